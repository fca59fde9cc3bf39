// The interface between a validated plan and a back end.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <vector>

#include "ogl/descriptors.h"
#include "tensor_view.h"

namespace ogl {

// What stays fixed from step to step.
struct Layout {
  std::vector<Slot> slots;
  std::vector<Segment> segments;
  int64_t row_floats = 0;
  int64_t spectrum_doubles = 0;

  // Appends a slot, and sets the `start` of its segments.
  void add_slot(int limit, int capacity, const std::vector<Segment>& members, Filter filter = {});

  // Raises unless these tensors are exactly the memory that the slots need on `device`.
  State state_of(const TensorView& rows, const TensorView& spectra, const TensorView& counts,
                 int device) const;
};

// Returns no filter for a layer so large that a library's matrix product is faster. Raises unless
// the tensors fit the weight.
Filter filter_of(const TensorView& covariance, const TensorView& matrix, const TensorView& weight);

// Sets the segment's size and order in memory. Returns false for an order that the kernels cannot
// walk: they know the logical order, channels-last in any dimension, and a transposed matrix.
bool describe_order(const TensorView& tensor, Segment& segment);

struct Active {
  int32_t slot;
  int32_t first_gradient;  // into Call::gradients, which has one pointer per segment of the slot
};

struct Call {
  Context context{};
  std::vector<Active> active;     // none of them empty
  std::vector<float*> gradients;  // in Mode::kProject, the vectors that are changed in place
  std::vector<Settings> groups;
  int threads = 1;
  void* stream = nullptr;
};

// Raises if two of the vectors that a projection changes in place share memory.
void refuse_overlaps(const Layout& layout, const Call& call);

class Executor {
 public:
  virtual ~Executor() = default;
  virtual bool accepts(const Layout&, const Slot&) const { return true; }
  virtual void run(const Layout& layout, const Call& call) const = 0;
};

// Returns device memory that lives as long as the plan.
using Allocate = std::function<void*(size_t bytes)>;
using MakeExecutor = std::unique_ptr<Executor> (*)(const Layout& layout, int device, void* stream,
                                                   const Allocate& allocate);

namespace cpu {
std::unique_ptr<Executor> make_executor(const Layout&, int, void*, const Allocate&);
}
namespace cuda {
std::unique_ptr<Executor> make_executor(const Layout&, int, void*, const Allocate&);
}

}  // namespace ogl
