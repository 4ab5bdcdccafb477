#include "cpu/strided.h"

namespace pg::cpu {
namespace {

constexpr int kRowsTogether = 8;  // more would not fit in the ways of one cache set

// Calls move(address, index) for each element, in an order that suits the caches.
template <class Move>
PG_INLINE void for_each_element(const Operand& operand, int64_t begin, int64_t count, Move move) {
  const Layout& layout = operand.layout;
  char* const data = operand.data;
  const int64_t width = layout.size[0], step = layout.stride[0];
  // Going down a few rows at once reads a transposed tensor's cache lines whole, and gives short
  // rows a loop of some length.
  const bool by_columns = layout.is_crossed() || (layout.ndim > 1 && width < 16);
  for (int64_t done = 0; done < count;) {
    int64_t length = count - done;
    if (by_columns) {
      const int64_t column = (begin + done) % width, row = (begin + done) / width % layout.size[1];
      const int64_t rows = lesser(length / width, layout.size[1] - row), down = layout.stride[1];
      if (column == 0 && rows >= kRowsTogether) {
        char* top = data + layout.offset(begin + done);
        for (int64_t left = rows / kRowsTogether; left > 0; --left) {
          for (int64_t x = 0; x < width; ++x) {
            PG_UNROLL
            for (int y = 0; y < kRowsTogether; ++y)
              move(top + x * step + y * down, done + y * width + x);
          }
          top += kRowsTogether * down;
          done += kRowsTogether * width;
        }
        continue;
      }
      if (layout.size[1] >= kRowsTogether)
        length = lesser(length, (column ? 1 : greater<int64_t>(rows, 1)) * width - column);
    }
    layout.for_each_run(begin + done, length, [&](int64_t offset, int64_t first, int64_t run) {
#pragma GCC unroll 8
      for (int64_t i = 0; i < run; ++i) move(data + offset + i * step, done + first + i);
    });
    done += length;
  }
}

template <class Visitor>
void visit_width(DType dtype, Visitor&& visit) {
  switch (format_of(dtype).bytes) {
    case 1:
      return visit(uint8_t{});
    case 2:
      return visit(uint16_t{});
    case 4:
      return visit(uint32_t{});
    default:
      return visit(uint64_t{});
  }
}

}  // namespace

void gather(const Operand& from, int64_t begin, int64_t count, char* adjacent) {
  visit_width(from.dtype, [&](auto bits) {
    for_each_element(from, begin, count, [adjacent](const char* address, int64_t i) {
      memcpy(adjacent + i * sizeof(bits), address, sizeof(bits));
    });
  });
}

void scatter(const Operand& to, int64_t begin, int64_t count, const char* adjacent) {
  visit_width(to.dtype, [&](auto bits) {
    for_each_element(to, begin, count, [adjacent](char* address, int64_t i) {
      memcpy(address, adjacent + i * sizeof(bits), sizeof(bits));
    });
  });
}

}  // namespace pg::cpu
