// A bundle is the unit of work: one (image, view, tile) for each SIMD lane. The tiles have one shape, so the lanes run
// the same loops. Tile coordinates are a map's coordinates minus the lane's origin.
#pragma once

#include <algorithm>
#include <vector>

#include "core/plan.h"
#include "cpu/runtime/simd.h"

namespace rotsym::ROTSYM_TARGET {

struct Lane {
  int64_t image;
  int view;
  int row, col;  // the origin, in the last map
};

// The part of one map that a bundle needs, halo included, in tile coordinates.
struct Tile {
  Box padded;     // what the next layer reads, zero padding included
  Box valid;      // the part of that which is inside the map in at least one lane
  Box interior;   // inside the map in every lane
  Ints row, col;  // each lane's origin in this map
  Size map;
  int channels;

  // Zero padding for lanes whose origins differ: clears each lane of a pixel that is outside the map in that lane.
  // `pixels` holds the columns `cols` of row y.
  void zero_padding(int y, Span cols, Vec* pixels) const {
    const Span skipped = interior.rows.contains(y) ? interior.cols : Span{};
    const Ints in_row = (row + y >= 0) & (row + y < map.rows);
    for (int x = cols.begin; x < cols.end; ++x) {
      if (skipped.contains(x)) x = skipped.end;
      if (x >= cols.end) break;
      const Ints inside = in_row & (col + x >= 0) & (col + x < map.cols);
      Vec* pixel = pixels + static_cast<ptrdiff_t>(x - cols.begin) * channels;
      for (int c = 0; c < channels; ++c) pixel[c] = inside ? pixel[c] : Vec{};
    }
  }
};

struct Bundle {
  Lane lanes[kLanes];  // idle lanes repeat the last used one
  int used = 0;
  bool aligned = false;     // the lanes share one origin, so tile coordinates are made the maps' own
  std::vector<Tile> tiles;  // per map: the canvas, each layer's output, and the scores

  void add(const Lane& lane) { lanes[used++] = lane; }

  // Sets `tiles`, by following `box` of each lane's last map back through the layers.
  void place(const Plan& plan, Box box) {
    std::fill(lanes + used, lanes + kLanes, lanes[used - 1]);
    Box origins;
    for (const Lane& lane : lanes) origins = origins.joined({{lane.row, lane.row + 1}, {lane.col, lane.col + 1}});
    int low_row = origins.rows.begin, high_row = origins.rows.end - 1;
    int low_col = origins.cols.begin, high_col = origins.cols.end - 1;
    aligned = low_row == high_row && low_col == high_col;
    if (aligned) {
      box = {box.rows.shifted(low_row), box.cols.shifted(low_col)};
      low_row = high_row = low_col = high_col = 0;
      for (Lane& lane : lanes) lane.row = lane.col = 0;
    }
    Ints row{}, col{};
    for (int i = 0; i < kLanes; ++i) {
      lane_of(&row, i) = lanes[i].row;
      lane_of(&col, i) = lanes[i].col;
    }

    const int depth = plan.depth();
    tiles.resize(depth + 2);
    for (int l = depth + 1; l >= 0; --l) {
      if (l < depth) {
        const Layer& layer = plan.layers[l];
        box = layer.input_box(tiles[l + 1].valid);
        row *= layer.step();
        col *= layer.step();
        for (int* origin : {&low_row, &high_row, &low_col, &high_col}) *origin *= layer.step();
      }
      const Size map = plan.maps[std::min(l, depth)];
      const Box valid{box.rows.clipped({-high_row, map.rows - low_row}),
                      box.cols.clipped({-high_col, map.cols - low_col})};
      const Box interior{{-low_row, map.rows - high_row}, {-low_col, map.cols - high_col}};
      const int channels = l ? plan.layer(l - 1).outputs : plan.canvas.channels;
      tiles[l] = {box, valid, interior, row, col, map, channels};
    }
  }
};

}  // namespace rotsym::ROTSYM_TARGET
