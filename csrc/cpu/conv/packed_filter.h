// The packed B operand of the GEMM microkernels, and their register blocking.
#pragma once

#include <algorithm>
#include <memory>

#include "core/geometry.h"
#include "cpu/conv/matrices.h"

namespace rotsym::ROTSYM_TARGET {

// Splits `total` into as few parts of at most `most` as possible, whose sizes differ by at most one.
struct EvenSplit {
  int parts, small, longer;  // the first `longer` parts have size small + 1

  EvenSplit(unsigned total, unsigned most)
      : parts((total + most - 1) / most), small(parts ? total / parts : 0), longer(parts ? total % parts : 0) {}
  int size(int part) const { return small + (part < longer); }
};

// A microkernel's register block is Mr pixels by Nr registers of outputs.
constexpr int kMaxNr = kRegisters / (kLanes > 1 ? 4 : 8), kMaxMr = 8;

// The register budget: all accumulators, the operands that are held as vectors, and one broadcast scalar. The vectors
// are pixels in the many-lanes layout, and weights in the one-lane layout.
constexpr int max_broadcasts(int vectors) { return std::min(kMaxMr, (kRegisters - 1) / vectors - 1); }
constexpr int max_vectors(int scalars) { return std::min(kMaxMr, (kRegisters - 1) / (scalars + 1)); }
constexpr int max_mr(int outputs) { return kLanes > 1 ? max_vectors(outputs) : max_broadcasts(outputs); }

// In the one-lane layout, the remainder `outputs % kWidth` is computed either in a padded register, or as dot products
// that are vectorised along the inputs. `count` is that remainder if dot products are cheaper, and else zero.
struct DotOutputs {
  int count = 0;
  double cost = 0;  // of those dot products per pixel, in multiply-add instructions

  DotOutputs(int rows, int depth, int outputs) {
    constexpr double kPerRow = 0.5, kPerSum = 7;
    const int rest = outputs % kWidth;
    const double padded = rest ? static_cast<double>(rows) * depth * (outputs < kWidth ? 1.3 : 1) : 0;
    const double dots = rest * (rows * (ceil_div(depth, kWidth) + kPerRow) * (rest < 3 ? 1.6 : 1.1) + kPerSum);
    if (kLanes == 1 && dots < padded) {
      count = rest;
      cost = dots;
    }
  }
};

// A K x N matrix, with N = `outputs` and K = `rows` x `depth`. Each kernel row meets `depth` inputs that are contiguous
// in a map: kernel width x input channels.
struct PackedFilter {
  int rows, depth, outputs;
  int dot_outputs;         // the last outputs, which DotMicrokernel computes
  EvenSplit blocks, dots;  // the Nr of each block: in registers for GemmMicrokernel, and in outputs for DotMicrokernel
  int mr;

  // From weights as [row][depth][output].
  explicit PackedFilter(const Matrices& hwio)
      : rows(hwio.count),
        depth(hwio.rows),
        outputs(hwio.cols),
        dot_outputs(DotOutputs(rows, depth, outputs).count),
        blocks(registers_of(outputs - dot_outputs), kMaxNr),
        dots(dot_outputs, kMaxNr),
        mr(max_mr(std::max(blocks.size(0), dots.size(0)))) {
    const ptrdiff_t blocked = terms() * registers_of(outputs - dot_outputs) * kPerRegister;
    dots_start_ = (blocked + kCopied) / kWidth + 1;
    storage_.reset(new Register[dots_start_ + dot_outputs * dot_length()]);
    pack_blocks(hwio);
    pack_dots(hwio);
  }

  // [block][row][depth][output of the block], up to a whole register
  const Real* weights() const { return reinterpret_cast<const Real*>(storage_.get()); }
  // [block][row][register of the depth][output of the block], with zeros up to a whole register
  const Register* dot_weights() const { return storage_.get() + dots_start_; }
  ptrdiff_t dot_length() const { return static_cast<ptrdiff_t>(rows) * ceil_div(depth, kWidth); }

 private:
  static constexpr int kCopied = kLanes > 1 ? kMaxNr : kWidth;  // per memcpy; the next copy overwrites the excess
  static_assert(kCopied <= Matrices::kSlack);

  ptrdiff_t terms() const { return static_cast<ptrdiff_t>(rows) * depth; }

  void pack_blocks(const Matrices& hwio) {
    Real* next = reinterpret_cast<Real*>(storage_.get());
    const ptrdiff_t pitch = outputs;
    for (int block = 0, first = 0; block < blocks.parts; first += blocks.size(block++) * kPerRegister) {
      const int width = blocks.size(block) * kPerRegister;
      const Real* from = hwio.data + first;
      for (ptrdiff_t left = terms(); left > 0; --left, from += pitch, next += width)
        for (int o = 0; o < (kLanes > 1 ? 1 : width); o += kCopied)
          std::memcpy(next + o, from + o, kCopied * sizeof(Real));
    }
  }

  void pack_dots(const Matrices& hwio) {
    Register* next = storage_.get() + dots_start_;
    for (int block = 0, first = outputs - dot_outputs; block < dots.parts; first += dots.size(block++))
      for (int row = 0; row < rows; ++row)
        for (int d = 0; d < depth; d += kWidth)
          for (int o = first; o < first + dots.size(block); ++o) {
            *next = Register{};
            Real* lanes = reinterpret_cast<Real*>(next++);
            const Real* from = hwio.at(row, d) + o;
            for (int i = 0, count = std::min(kWidth, depth - d); i < count; ++i) lanes[i] = from[i * hwio.cols];
          }
  }

  std::unique_ptr<Register[]> storage_;
  ptrdiff_t dots_start_;
};

}  // namespace rotsym::ROTSYM_TARGET
