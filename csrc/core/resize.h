// Linear interpolation along one axis, as torch's `interpolate` defines it.
//
// A cell is the space between two neighbouring source points. Cell i lies between points i - 1 and
// i, so there is one more cell than points: what lies before the first point is cell 0, and what
// lies on or after the last is the last. Coordinates are exact fractions, where torch's are
// rounded.
#pragma once

#include "core/portable.h"

namespace pg {

struct Axis {
  int points, outputs;
  int64_t step, start, unit;  // output d lies (start + d * step) / unit cells along

  static Axis between(int points, int outputs, bool align_corners) {
    if (align_corners) {
      const int64_t unit = greater(outputs - 1, 1);
      return {points, outputs, outputs > 1 ? points - 1 : 0, unit, unit};
    }
    return {points, outputs, 2 * int64_t{points}, int64_t{points} + outputs, 2 * int64_t{outputs}};
  }

  PG_INLINE int cells() const { return points + 1; }
  PG_INLINE int cell_of(int output) const {
    return divide_nonnegative(start + output * step, unit);
  }

  // The first output in this cell or a later one.
  PG_INLINE int first_output(int cell) const {
    const int64_t ahead = cell * unit - start;
    if (ahead <= 0) return 0;
    return step ? lesser<int64_t>(divide_nonnegative(ahead + step - 1, step), outputs) : outputs;
  }

  // No cell has more outputs than this.
  int most_in_cell() const {
    return step ? lesser<int64_t>(ceil_div(unit, step), outputs) : outputs;
  }

  // A cell's two points. The outer cells have only one, which then has the whole weight.
  PG_INLINE int before(int cell) const { return lesser(greater(cell - 1, 0), points - 1); }
  PG_INLINE int after(int cell) const { return lesser(cell, points - 1); }

  // Of the point after; the point before has the rest.
  template <class Real>
  PG_INLINE Real weight(int cell, int output) const {
    if (cell == 0 || cell >= points) return cell == 0;
    return Real(start + output * step - cell * unit) / Real(unit);
  }
};

}  // namespace pg
