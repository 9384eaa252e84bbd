// Rows that lie too far apart for the processor to foresee them, asked for between the blocks of a product. They go a
// few at a time: a burst would fill the queue of loads, and stall.
#pragma once

#include "product.h"

namespace colofast {
namespace {

class Lookahead {
 public:
  // Forgets the rows so far. The next ones have `floats` values each.
  void restart(int64_t floats) { asked_ = count_ = 0, floats_ = floats; }

  // Rows past the capacity are left out, which costs only speed.
  void add(const float* first, int64_t step, int64_t rows) {
    rows = smaller(rows, kMaxRows - count_);
    for (int64_t n = 0; n < rows; ++n) rows_[count_ + n] = first + n * step;
    count_ += rows;
  }

  void spread_over(int64_t turns) { each_turn_ = ceil_div(count_, turns); }

  INLINE void take_turn() {
    for (const int64_t end = smaller(asked_ + each_turn_, count_); asked_ < end; ++asked_) {
      for (int64_t d = 0; d < floats_; d += kLine) prefetch(rows_[asked_], d);
    }
  }

  // The product, with a turn before each block of its rows.
  void multiply(Product product, int64_t rows, int64_t columns) {
    for (const int64_t block = block_rows(columns); rows > 0 && asked_ < count_; rows -= block) {
      take_turn();
      colofast::multiply(product, smaller(rows, block), columns);
      if (rows > block) product.a += block * product.a_row, product.c += block * product.c_row;
    }
    if (rows > 0) colofast::multiply(product, rows, columns);
  }

 private:
  static constexpr int64_t kMaxRows = 1024;
  const float* rows_[kMaxRows];
  int64_t asked_ = 0, count_ = 0, each_turn_ = 0, floats_ = 0;
};

}  // namespace
}  // namespace colofast
