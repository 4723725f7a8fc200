// A bound on the rounding error of Winograd's method, and the tests that hand work back to direct convolution.
//
// Direct convolution rounds an output in proportion to the pixels under its kernel, and in the same way at every place.
// Winograd's method rounds it in proportion to all the pixels of its Winograd tile, and differently in each column. So
// the input transform records each channel's peak magnitude in each tile, and a layer of n weights per output adds to
// output o
//
//     error(o)^2 <= kRounding^2 (n + kTransformTerms) sum over inputs i and taps of (weight(o, i, tap) peak(i))^2,
//
// which is kRounding times Cauchy and Schwarz's bound on the sum of the terms' magnitudes. No activation or
// pooling enlarges an error. Later layers carry errors on as independent ones, by the squares of their weights. That
// makes the bound a probabilistic one: the worst case grows by sqrt(n) in each layer, and would rule the method out
// everywhere. One layer's largest error is up to about 0.6 of it, with or without row_pairs.h. Under weights of one
// sign on a flat image with a large offset it can reach 1.4 times the bound, and direct convolution's is larger still.
//
// A square that overflows, and any NaN, fails each test. Squares are kept from underflowing, which only adds to a
// bound.
#pragma once

#include <cmath>
#include <numeric>
#include <vector>

#include "cpu/pipeline/row_pipeline.h"

namespace rotsym::ROTSYM_TARGET {

constexpr Real kEpsilon = std::numeric_limits<Real>::epsilon();
constexpr Real kRounding = 3 * kEpsilon, kTransformTerms = 32;
// The largest bounds that pass, relative to a score and to the norm of a gradient.
constexpr Real kScoreTolerance = 1536 * kEpsilon, kGradientTolerance = 1024 * kEpsilon;

template <class T>
constexpr T squared(T x) {
  return x * x;
}

// For what has passed the first `depth` layers. The bound takes all their ReLUs as open, while half of the real ones
// are shut, and pass only their slope.
inline Real tolerance(Real base, const Plan& plan, int depth) {
  constexpr double kMostLoss = 256;  // that of eight ReLUs
  double loss = 1;
  for (int l = 0; l < depth && loss < kMostLoss; ++l) loss *= 2 / (1 + squared(plan.layers[l].slope));
  return base * std::sqrt(static_cast<Real>(std::min(loss, kMostLoss)));
}

// Arrays here hold a Vec for each channel of each map. Errors are squared, and in units of kRounding.
class ErrorBound {
 public:
  ErrorBound(const Plan& plan, const PackedWeights& packed) : plan_(plan), packed_(packed) {
    for (const Layer& layer : plan.layers) offsets_.push_back(offsets_.back() + layer.inputs);
    offsets_.push_back(offsets_.back() + plan.layers.back().outputs);
  }

  ptrdiff_t offset(int map) const { return offsets_[map]; }
  ptrdiff_t size() const { return offsets_.back() + plan_.heads; }

  // The peaks that the pipeline has met so far; zero where a layer is direct.
  void read_peaks(const RowPipeline& pipeline, Vec* peaks) const {
    std::fill_n(peaks, size(), Vec{});
    for (int l = 0; l < plan_.depth(); ++l) {
      const Layer& layer = plan_.layers[l];
      for (int phase = 0; pipeline.peaks(l) && phase < layer.stride; ++phase)
        raise(pipeline.peaks(l) + phase * layer.inputs, layer.inputs, peaks + offset(l));
    }
  }

  static void raise(const Vec* others, ptrdiff_t count, Vec* peaks) {
    for (ptrdiff_t i = 0; i < count; ++i) peaks[i] = larger(others[i], peaks[i]);
  }

  // A layer's own rounding, as an error of its input.
  Vec rounding(int group, int l, int channel, const Vec* peaks) const {
    const Vec peak = peaks[offset(l) + channel];
    return (packed_[group][l].winograd ? (terms(l) + kTransformTerms) * peak * peak : Vec{}) + kLeastSquare;
  }

  // Fills in the errors of the maps up to `last`. The layers before `first` were direct.
  void propagate(int group, int first, int last, const Vec* peaks, Vec* errors) const {
    std::fill_n(errors, size(), Vec{});
    bool inexact = false;
    for (int l = first; l < last; ++l) {
      const PackedLayer& packed = packed_[group][l];
      if (!(inexact |= packed.winograd.has_value())) continue;
      const Layer layer = layer_of(l);
      Vec* __restrict const out = errors + offset(l + 1);
      // Inputs that differ in rounding make even a direct sum round differently, and it starts from the bias.
      for (int o = 0; packed.bias && o < layer.outputs; ++o)
        out[o] = splat((1 + terms(l) / 16) * packed.bias[o] * packed.bias[o]);
      const Real* __restrict gains = packed.gains.data();
      for (int i = 0; i < layer.inputs; ++i, gains += layer.outputs) {
        const Vec error = errors[offset(l) + i] + rounding(group, l, i, peaks);
        for (int o = 0; o < layer.outputs; ++o) out[o] += gains[o] * error;
      }
    }
  }

  // Gives the errors of the heads.
  void score_errors(int group, const Vec* peaks, Vec* heads) const {
    Scratch scratch;
    Vec* const errors = scratch.take<Vec>(size());
    propagate(group, 0, plan_.depth() + 1, peaks, errors);
    std::copy_n(errors + offset(plan_.depth() + 1), plan_.heads, heads);
  }

 private:
  Layer layer_of(int l) const { return l < plan_.depth() ? plan_.layers[l] : plan_.readout(); }
  Real terms(int l) const {
    return static_cast<Real>(layer_of(l).inputs) * static_cast<Real>(squared(layer_of(l).kernel));
  }

  const Plan& plan_;
  const PackedWeights& packed_;
  std::vector<ptrdiff_t> offsets_{0};
};

// The forward pass.

// The plan and the tensors with one more head in each group. It reads the mean magnitude of the other heads' terms,
// to which direct convolution's own rounding is proportional, however those terms cancel. Negative
// activations make it read less, which only makes the tests stricter.
struct MagnitudeHead {
  Plan plan;
  Tensors inputs;
  std::vector<Real> readout;

  MagnitudeHead(const Plan& original, const Tensors& tensors) : plan(original), inputs(tensors) {
    const ptrdiff_t channels = plan.layers.back().outputs;
    readout.resize(plan.groups * ++plan.heads * channels);
    for (int group = 0; group < plan.groups; ++group) {
      const Real* head = LayerTensors(original, tensors, group, plan.depth()).weights;
      Real* const mean = std::copy_n(head, original.heads * channels, readout.data() + group * plan.heads * channels);
      for (int h = 0; h < original.heads; ++h, head += channels) {
        Real total = std::numeric_limits<Real>::min();
        for (ptrdiff_t c = 0; c < channels; ++c) total += std::abs(head[c]);
        for (ptrdiff_t c = 0; c < channels; ++c) mean[c] += std::abs(head[c]) / total;
      }
    }
    inputs.readout = readout.data();
  }

  // Its least score in a row of pixels, each of so many `heads`.
  static Vec least(const Vec* scores, ptrdiff_t heads, int pixels) {
    Vec low = splat(kInfinity), other = low;  // two chains hide the latency
    const Vec *front = scores + heads - 1, *back = front + (pixels - 1) * heads;
    for (; front <= back; front += heads, back -= heads) low = smaller(*front, low), other = smaller(*back, other);
    return smaller(low, other);
  }
};

inline Real score_tolerance(const Plan& plan) { return tolerance(kScoreTolerance, plan, plan.depth()); }

// The largest error in the scores that compete for one result.
class ScoreError {
 public:
  ScoreError() = default;
  // Of one tile.
  ScoreError(Real error, bool even) : anywhere_(smaller(error, kInfinity)), in_uneven_(even ? 0 : anywhere_) {}

  // Whether a tile's error is small beside the magnitude at each of its positions, so that no faint score can drown.
  static bool is_even(Real magnitude_error, Real least_magnitude, Real tolerance) {
    return kRounding * std::sqrt(magnitude_error) <= tolerance * least_magnitude;
  }

  void merge(ScoreError other) {
    anywhere_ = std::max(anywhere_, other.anywhere_), in_uneven_ = std::max(in_uneven_, other.in_uneven_);
  }

  // Whether the highest score is exact enough. In no tile may it be so small as to be mere rounding.
  ROTSYM_INLINE bool allows(Real best, Real tolerance) const {
    const Real square = squared(best * (1 / kRounding));
    return (square + anywhere_ < kInfinity) & (in_uneven_ <= squared(tolerance) * square) &
           ((best == 0) | (anywhere_ <= 4 * square));
  }

  // Whether `other` cannot equal `best` in exact arithmetic. The readout's own rounding is taken from `best`.
  ROTSYM_INLINE bool separates(Real best, Real other) const {
    const Real gap = (best - other) * (1 / kRounding) - 2 * std::abs(best);
    return (gap > 0) & (gap * gap > anywhere_);
  }

  // Whether they are as close as rounding usually leaves equal scores. A wrong guess costs time, and no exactness.
  bool suggests_tie(Real best, Real other) const { return squared(6 * (best - other) / kRounding) <= anywhere_; }

 private:
  Real anywhere_ = 0, in_uneven_ = 0;
};

// The backward pass.

constexpr Real kChance = 2048 * kEpsilon;  // at most, that a ReLU is in doubt

// Finds the ReLUs of one bundle that rounding may have opened. Chance puts a few there, as it does in direct
// convolution. More mean that inputs of exactly zero are common, or that the error is large beside the maps.
class ReluGuard {
 public:
  ReluGuard(const Plan& plan, const ErrorBound& bound, const PackedLayer* layers, int group, Scratch& scratch)
      : plan_(plan),
        bound_(bound),
        layers_(layers),
        group_(group),
        direct_depth_(plan.max_pooled_depth()),
        pixels_(plan.depth() + 1),
        bounded_(plan.depth() + 1, INT32_MIN) {
    for (Vec** array : {&peaks_, &errors_, &doubtful_})
      std::fill_n(*array = scratch.take<Vec>(bound.size() + kPerRegister), bound.size() + kPerRegister, Vec{});
  }

  const Vec* peaks() const { return peaks_; }
  const Vec* errors() const { return errors_; }

  // Bounds the errors of all the rows that the pipeline has made.
  void update(const RowPipeline& pipeline) {
    if (std::exchange(scanned_, pipeline.steps()) == pipeline.steps()) return;
    for (int l = 0; l <= plan_.depth(); ++l)
      bounded_[l] = pipeline.next_row(l) * (l ? plan_.layers[l - 1].window() : 1);
    bound_.read_peaks(pipeline, peaks_);
    bound_.propagate(group_, direct_depth_, plan_.depth(), peaks_, errors_);
  }

  // Unpooled row y of map l, which Winograd's method made.
  void inspect(const RowPipeline& pipeline, int l, int y, Span cols) {
    if (y >= bounded_[l]) update(pipeline);
    const RowBuffer& map = pipeline.unpooled(l);
    const ptrdiff_t channels = map.channels, end = cols.size() * channels;
    const Vec* const values = map.at(y, cols.begin);
    Vec *const errors = errors_ + bound_.offset(l), *const counts = doubtful_ + bound_.offset(l);
    for_each_register(1, channels, [=](ptrdiff_t, ptrdiff_t c, auto store) ROTSYM_INLINED {
      const Register limit = squared(kTypicalError) * load(errors + c);
      RegisterInts count{};
      for (ptrdiff_t i = c; i < end; i += channels) {
        const Register value = load(values + i);
        const RegisterInts open = value <= 0 ? count : count + 1;
        count = value * value > limit ? count : open;
      }
      store(counts + c, load(counts + c) + __builtin_convertvector(count, Register));
    });
    pixels_[l] += cols.size();
  }

  // Of map l, in the first `lanes` lanes: all that were inspected, and those in doubt.
  double relus(int l, int lanes) const { return static_cast<double>(pixels_[l] * lanes) * plan_.layers[l - 1].outputs; }
  double doubtful(int l, int lanes) const {
    const Vec total = std::accumulate(doubtful_ + bound_.offset(l), doubtful_ + bound_.offset(l + 1), Vec{});
    return std::accumulate(reinterpret_cast<const Real*>(&total), reinterpret_cast<const Real*>(&total) + lanes, 0.0);
  }

  bool passes(int lanes) const {
    for (int l = 1; l <= plan_.depth(); ++l) {
      const int channels = plan_.layers[l - 1].outputs;
      const Real allowed = kChance * static_cast<Real>(pixels_[l] * channels) + kStray;
      // A ReLU's input is its bias wherever the layer's is zero. If rounding can drown that, nothing is put down to
      // chance. The bound is tight for the first layer, and overstates the error of later ones.
      const Real margin = l == 1 ? Real{2} : Real{1} / 64;
      Vec total{};
      for (int c = 0; pixels_[l] && c < channels; ++c) {
        const Real bias = layers_[l - 1].bias[c] / (kTypicalError * margin);
        const Vec count = doubtful_[bound_.offset(l) + c];
        total += errors_[bound_.offset(l) + c] < bias * bias ? count : count * (allowed + 1);
      }
      for (int lane = 0; lane < lanes; ++lane)
        if (lane_of(&total, lane) > allowed) return false;
    }
    return true;
  }

 private:
  // The bound is one on the largest of many errors, and a count needs only most of them.
  static constexpr Real kTypicalError = kRounding / 6;
  static constexpr Real kStray = sizeof(Real) == 4 ? 3 : 0;  // per tile; float64 leaves chance no room

  const Plan& plan_;
  const ErrorBound& bound_;
  const PackedLayer* const layers_;
  const int group_, direct_depth_;
  std::vector<int64_t> pixels_;  // inspected, per map
  std::vector<int> bounded_;     // the end of the unpooled rows that errors_ hold for, per map
  int64_t scanned_ = -1;
  Vec *peaks_, *errors_, *doubtful_;
};

// The squared error of one layer's gradients, summed over bundles.
class GradientError {
 public:
  // `output` and `input` hold the squares of the gradients on either side of layer l, past their ReLUs and summed by
  // channel. `input` is empty where no ReLU's gradient is needed.
  void add_bundle(const Plan& plan, const ErrorBound& bound, const PackedLayer* layers, int group, int l,
                  const ReluGuard& maps, int lanes, const std::vector<double>& output,
                  const std::vector<double>& input) {
    const int inputs = l ? plan.layers[l - 1].outputs : plan.canvas.channels;
    tolerance_ = tolerance(kGradientTolerance, plan, l);
    // 1. The weights' gradient multiplies the output's gradient by the input, errors and all.
    Vec errors{};
    for (int i = 0; i < inputs; ++i)
      errors += bound.rounding(group, l, i, maps.peaks()) + kInheritedShare * maps.errors()[bound.offset(l) + i];
    const bool inexact =
        std::any_of(layers, layers + l + 1, [](const PackedLayer& packed) { return packed.winograd.has_value(); });
    double worst = 0;
    for (int lane = 0; lane < kLanes; ++lane) worst = std::max<double>(lane_of(&errors, lane), worst);
    if (inexact) weights_ += worst * std::accumulate(output.begin(), output.end(), kUnderflow);
    if (layers[l].winograd) relus_ += maps.relus(l + 1, lanes), doubtful_ += maps.doubtful(l + 1, lanes);
    // 2. The input's gradient is rounded before the ReLUs drop some of it, and the error may pass where that does not.
    if (input.empty() || !layers[l].winograd) return;
    const Layer& layer = plan.layers[l];
    const double terms = static_cast<double>(layer.outputs) * squared(layer.kernel) + kTransformTerms;
    const double share = plan.layers[l - 1].pool == Pool::kAverage ? 0.25 : 1;  // of a square, that passes the pooling
    for (int o = 0; o < layer.outputs; ++o)
      inputs_ += share * terms * layers[l].output_gains[o] * (output[o] + kUnderflow);
    input_norm_ = std::accumulate(input.begin(), input.end(), input_norm_);
  }

  void merge(const GradientError& other) {
    weights_ += other.weights_, inputs_ += other.inputs_, input_norm_ += other.input_norm_;
    relus_ += other.relus_, doubtful_ += other.doubtful_;
    tolerance_ = std::max(tolerance_, other.tolerance_);
  }

  // Given the finished gradient of the layer's weights, if there is one.
  bool passes(const LayerTensors& grad) const {
    if (doubtful_ > kChance * relus_ || !std::isfinite(weights_)) return false;
    const auto within = [this](double error, double norm) {
      return std::isfinite(norm) && kRounding * std::sqrt(error) <= tolerance_ * std::sqrt(norm);
    };
    if (!within(inputs_, input_norm_)) return false;
    if (!grad.weights) return true;
    Register squares{};
    const int64_t size = grad.layer.weights(), whole = size / kWidth * kWidth;
    for (int64_t i = 0; i < whole; i += kWidth) squares += load(grad.weights + i) * load(grad.weights + i);
    const double norm =
        std::inner_product(grad.weights + whole, grad.weights + size, grad.weights + whole, sum(squares));
    return within(weights_ * grad.layer.kernel * grad.layer.kernel, norm);
  }

 private:
  // An input's error is eight times as tolerable as a layer's own: most of it is cancellation in earlier layers, which
  // direct convolution suffers too.
  static constexpr Real kInheritedShare = Real{1} / 64;
  static constexpr double kUnderflow = std::numeric_limits<Real>::min();  // what a sum of squares may have lost

  double weights_ = 0, inputs_ = 0, input_norm_ = 0, relus_ = 0, doubtful_ = 0, tolerance_ = 0;
};

}  // namespace rotsym::ROTSYM_TARGET
