// Estimates of time, in multiply-add instructions, for choosing among ways to do one job.
#pragma once

#include "core/plan.h"
#include "cpu/simd.h"

namespace rotsym::ROTSYM_TARGET {

enum class Pass { kForward, kBackward };

// How the windows of a bundle lie.
enum class Lanes { kAligned, kScattered, kOne };
constexpr Lanes kOwnAligned = kLanes > 1 ? Lanes::kAligned : Lanes::kOne,
                kOwnScattered = kLanes > 1 ? Lanes::kScattered : Lanes::kOne;

// One output pixel of a direct convolution. With one lane, each instruction needs a load of its own more often.
inline double pixel_cost(const Layer& layer, Lanes lanes) {
  const double registers = lanes == Lanes::kOne ? ceil_div(layer.outputs, kWidth) * 1.15 + 0.3 : layer.outputs;
  return registers * layer.inputs * layer.kernel * layer.kernel;
}

// Roughly what is left of a view once its corners are skipped: the image, widened by a receptive field.
inline double computed_share(const Plan& plan) {
  const Canvas& canvas = plan.canvas;
  Size field{1, 1};
  for (int l = plan.depth() - 1; l >= 0; --l) field = plan.input_block(l, field);
  const double rows = canvas.image_rows + field.rows, cols = canvas.image_cols + field.cols;
  return canvas.edge ? 1 : std::min(1.0, rows * cols / canvas.rows / canvas.cols);
}

// One bundle, for a block of the last map. The backward pass is counted per sweep, of which it makes three.
inline double bundle_cost(const Plan& plan, Size block, Lanes lanes, Pass pass) {
  constexpr double kPerRow = 200, kPerScore = 5;
  const bool one = lanes == Lanes::kOne;
  const double per_weight = pass == Pass::kForward ? 0 : one ? 4.0 / kWidth : 2;    // to sum its gradient
  const double per_pixel = one ? 6 : kWidth, per_channel = one ? 3 : 1.5 * kWidth;  // to read the image
  const auto area = [&] { return static_cast<double>(block.rows) * block.cols; };
  double total = pass == Pass::kForward ? area() * (pixel_cost(plan.readout(), lanes) + kPerScore * plan.heads) : 0;
  for (int l = plan.depth() - 1; l >= 0; --l) {
    const Layer& layer = plan.layers[l];
    total +=
        area() * pixel_cost(layer, lanes) + per_weight * static_cast<double>(layer.weights()) + kPerRow * block.rows;
    // A window is cut off at the map's border only where that of every lane is.
    block = plan.input_block(l, block, lanes == Lanes::kScattered ? 2 : 1);
  }
  return total + area() * (per_pixel + per_channel * plan.canvas.channels);
}

// What a backward sweep saves by running the last layer at some winning `pixels` alone, whose patches it must copy.
inline double saved_at_winners(const Plan& plan, Size block, Lanes lanes, int64_t pixels) {
  const Layer& last = plan.layers.back();
  const double pixel = pixel_cost(last, lanes), patch = static_cast<double>(last.weights()) / last.outputs;
  const double sparse =
      lanes == Lanes::kOne ? pixels * (pixel + patch / 2) : (1.15 * pixels / kWidth + 0.5) * pixel + 3 * pixels * patch;
  return pixel * block.rows * block.cols - sparse;
}

}  // namespace rotsym::ROTSYM_TARGET
