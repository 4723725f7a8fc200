// The background: the maps of a canvas that holds only the fill value. Wherever a receptive field misses the rotated
// image, as in the canvas's corners, the pipeline copies from here instead of convolving.
//
// These maps are constant except near the zero padding, so they are computed on a canvas with its middle cut out.
#pragma once

#include <vector>

#include "cpu/conv/microkernel.h"
#include "cpu/runtime/bundle.h"
#include "cpu/runtime/row_buffer.h"

namespace rotsym::ROTSYM_TARGET {

class Background {
 public:
  // The small canvas, and how much was `cut`. Pixel (middle, middle) is the first that no layer's padding affects.
  struct Shape {
    Size canvas, cut;
    int middle;

    explicit Shape(const Plan& plan) : canvas(plan.maps[0]), cut{0, 0}, middle(0) {
      const int64_t side = std::max(canvas.rows, canvas.cols);
      int64_t reach = 0, stride = 1;
      for (const Layer& layer : plan.layers) {
        reach += layer.kernel / 2 * stride;
        stride *= layer.step();
        if (reach > side || stride > side) return;
      }
      const int64_t margin = std::max<int64_t>(ceil_div(reach, stride), plan.bound) * stride;
      const auto spare = [&](int size) {
        return static_cast<int>(std::max<int64_t>((size - 2 * margin) / stride - 1, 0) * stride);
      };
      cut = {spare(canvas.rows), spare(canvas.cols)};
      canvas = {canvas.rows - cut.rows, canvas.cols - cut.cols};
      middle = static_cast<int>(margin);
    }
  };

  // A plan for the small canvas, whose one view misses the image.
  static Plan small_plan(const Plan& plan) {
    Canvas canvas = plan.canvas;
    const Size size = Shape(plan).canvas;
    canvas.rows = size.rows;
    canvas.cols = size.cols;
    return Plan(canvas, {kNowhere}, plan.layers, 1, plan.heads, plan.bound, false);
  }

  Background() = default;
  // Copies lane 0 of every map(l), which a bundle of the small plan has computed in full.
  template <class Map>
  Background(const Plan& plan, const Bundle& bundle, Map map) {
    Shape shape(plan);
    for (int l = 0; l < plan.depth() + 2; ++l) {
      const Tile& tile = bundle.tiles[l];
      MapState& state = maps_.emplace_back(MapState{tile.valid, shape.cut, shape.middle, tile.channels, {}});
      const int run = tile.valid.cols.size() * tile.channels;
      state.values.resize(static_cast<size_t>(tile.valid.rows.size()) * run + kPerRegister);
      Real* next = state.values.data();
      for (int y = tile.valid.rows.begin; y < tile.valid.rows.end; ++y, next += run) {
        const Vec* row = map(l).at(y, tile.valid.cols.begin);
        for (int i = 0; i < run; ++i) next[i] = lane_of(row + i, 0);
      }
      const int stride = l < plan.depth() ? plan.layers[l].step() : 1;
      shape.cut = {shape.cut.rows / stride, shape.cut.cols / stride};
      shape.middle /= stride;
    }
  }

  // Writes the columns `cols` of row y of map l, except those that are `done`.
  void row(int l, int y, Span cols, Span done, Vec* out) const {
    const MapState& state = maps_[l];
    const int middle = state.middle, cut = state.cut.cols;
    const ptrdiff_t small_row = std::min(y, std::max(middle, y - state.cut.rows)) - state.box.rows.begin;
    const ptrdiff_t first = small_row * state.box.cols.size() - state.box.cols.begin;
    const Real* values = state.values.data();
    with_channels(state.channels, [&](auto channels) {
      for (const Span some :
           {Span{cols.begin, std::min(cols.end, done.begin)}, Span{std::max(cols.begin, done.end), cols.end}})
        for_each_register(some.size(), channels, [=](ptrdiff_t i, ptrdiff_t c, auto store) ROTSYM_INLINED {
          const ptrdiff_t x = some.begin + i, small_col = std::min(x, std::max<ptrdiff_t>(middle, x - cut));
          store(out + (x - cols.begin) * channels + c, operand(values + (first + small_col) * channels + c, 0));
        });
    });
  }

 private:
  struct MapState {
    Box box;
    Size cut;
    int middle, channels;
    std::vector<Real> values;  // [row][col][channel] of the box
  };
  std::vector<MapState> maps_;
};

}  // namespace rotsym::ROTSYM_TARGET
