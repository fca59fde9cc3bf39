// What a recipe does to a few adjacent columns. Shared by the CPU and CUDA.
//
// A Pack holds those columns in registers: a whole panel on the CPU, four columns on CUDA. It has
// load(from), store(to), scale(factor) and subtract(factor, other).
#pragma once

#include "ogl/recipe.h"

namespace ogl {

template <typename Pack>
OGL_SHARED void subtract_rows(const float* basis, int rows, const float* factors, Pack& pack) {
  OGL_UNROLL
  for (int r = 0; r < rows; ++r) pack.subtract(factors[r], Pack::load(basis + r * kPanel));
}

// `at` is the basis_offset of the pack's first column.
template <typename Pack>
OGL_SHARED void refine_columns(const Context& context, const Recipe& recipe, int64_t at,
                               Pack& update, Pack& gradient) {
  if (recipe.refined[kUpdate]) {
    subtract_rows(context.effective.rows + at, recipe.rows[kUpdate], recipe.first[kUpdate], update);
  }
  if (recipe.refined[kGradient]) {
    subtract_rows(context.learning.rows + at, recipe.rows[kGradient], recipe.first[kGradient],
                  gradient);
  }
}

// Projects `update`, and changes the learning basis.
template <typename Pack>
OGL_SHARED void finish_columns(const Context& context, const Recipe& recipe, int64_t at,
                               Pack& update, Pack gradient) {
  refine_columns(context, recipe, at, update, gradient);
  const float* effective = context.effective.rows + at;
  float* learning = context.learning.rows + at;
  const int begin = recipe.changed_begin, end = recipe.changed_end;
  const int rows = begin < end ? recipe.rows[kGradient] : 0;

  gradient.scale(recipe.gain);
  if (effective == learning && rows == recipe.rows[kUpdate]) {
    OGL_UNROLL
    for (int r = 0; r < rows; ++r) {
      const Pack row = Pack::load(learning + r * kPanel);
      update.subtract(recipe.last[kUpdate][r], row);
      gradient.subtract(recipe.last[kGradient][r], row);
    }
  } else {
    subtract_rows(effective, recipe.rows[kUpdate], recipe.last[kUpdate], update);
    subtract_rows(learning, rows, recipe.last[kGradient], gradient);
  }

  if (recipe.repaired_row >= 0) {
    // Summed apart from the row itself, whose rounding would swallow each tiny term.
    Pack correction{};
    subtract_rows(learning, recipe.rows[kGradient], recipe.last[kRepair], correction);
    Pack row = Pack::load(learning + recipe.repaired_row * kPanel);
    row.subtract(-1, correction);
    row.store(learning + recipe.repaired_row * kPanel);
  }

  OGL_UNROLL
  for (int r = begin; r < end; ++r) {
    Pack row = Pack::load(learning + r * kPanel);
    row.subtract(recipe.spread[r], gradient);
    row.store(learning + r * kPanel);
  }
}

}  // namespace ogl
