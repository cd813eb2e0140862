#include "support/meta_device.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include "ops/tensor.h"

namespace graft::testing {
namespace {

using c10::DispatchKey;

constexpr DispatchKey kWatch = DispatchKey::TESTING_ONLY_GenericMode;

struct Counts {
  int64_t reads = 0, launches = 0;
  bool is_in_launch = false;  // What a kernel's stand-in calls doesn't count again.
};

// They are thread-local because the dispatcher's fallback is a plain function, with no state of its own.
Counts& counts() {
  thread_local Counts all;
  return all;
}

// An operation that has no kernel for a device only calls others. Of those that have one, views and resizing only
// change a tensor's description.
bool starts_a_kernel(const c10::OperatorHandle& op) {
  const std::string& name = op.schema().name();
  if (name == "aten::copy_") return true;
  const auto& results = op.schema().returns();
  const bool is_view = !results.empty() && results[0].alias_info() != nullptr && !results[0].alias_info()->isWrite();
  return op.hasKernelForDispatchKey(DispatchKey::CPU) && !is_view && name != "aten::resize_" && name != "aten::set_";
}

std::span<c10::IValue> arguments_of(const c10::OperatorHandle& op, c10::Stack& stack) {
  return std::span(stack).last(op.schema().arguments().size());
}

void watch(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  const std::span<c10::IValue> arguments = arguments_of(op, *stack);
  bool on_device = false;
  bool on_host = false;  // Scalar CPU tensors don't count, since GPU operations accept them.
  for (const c10::IValue& argument : arguments) {
    for (const c10::IValue& each : argument.isList() ? argument.toListRef() : c10::ArrayRef(argument)) {
      if (!each.isTensor() || !each.toTensor().defined()) continue;
      on_device |= each.toTensor().is_meta();
      on_host |= each.toTensor().is_cpu() && each.toTensor().dim() > 0;
    }
  }
  const std::string& name = op.schema().name();
  if (name == "aten::copy_") {
    const bool to_device = arguments[0].toTensor().is_meta();
    const bool from_device = arguments[1].toTensor().is_meta();
    if (to_device && !from_device && !arguments[2].toBool()) throw Error("a blocking upload waits for the device");
    if (from_device && !to_device) {
      ++counts().reads;
      arguments[1] = at::zeros({});
    }
  } else if (on_device && on_host) {
    throw Error("{} has a stray CPU tensor", name);
  }
  if (on_device && (op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape)))
    throw Error("{} waits for the device", name);
  const bool is_launch = on_device && !counts().is_in_launch && starts_a_kernel(op);
  counts().launches += is_launch ? 1 : 0;
  const auto restore = c10::make_scope_exit([before = counts().is_in_launch] { counts().is_in_launch = before; });
  counts().is_in_launch |= is_launch;
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kWatch), stack);
}

// Many meta kernels exist only in Python. This fallback gets the results' shapes by running the CPU's kernel on zeros.
void shapes_from_cpu(const c10::OperatorHandle& op, c10::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard unwatched(kWatch);
  const std::span<c10::IValue> arguments = arguments_of(op, *stack);
  std::vector<std::pair<Tensor, Tensor>> stand_ins;
  for (c10::IValue& argument : arguments) {
    if (!argument.isTensor() || !argument.toTensor().is_meta()) continue;
    const Tensor original = argument.toTensor();
    argument = stand_ins.emplace_back(at::zeros(original.sizes(), original.dtype()), original).first;
  }
  op.callBoxed(stack);
  for (c10::IValue& result : std::span(*stack).last(op.schema().returns().size())) {
    if (!result.isTensor() || !result.toTensor().defined()) continue;
    const Tensor made = result.toTensor();
    const auto changed = std::ranges::find_if(stand_ins, [&](const auto& pair) { return pair.first.is_same(made); });
    result = changed == stand_ins.end() ? made.to(at::kMeta) : changed->second.resize_(made.sizes());
  }
}

// Gives every tensor a dummy address to pass to a kernel. As with a GPU's memory, the host can't read it.
class NoMemory final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t /*bytes*/) override {
    return {reinterpret_cast<void*>(256), at::kMeta};  // NOLINT(performance-no-int-to-ptr)
  }
  void copy_data(void* /*to*/, const void* /*from*/, size_t /*bytes*/) const override {}
};

void register_kernels() {
  static NoMemory allocator;
  c10::SetAllocator(at::kMeta, &allocator, /*priority=*/1);
  static torch::Library watcher(torch::Library::IMPL, "_", kWatch, __FILE__, __LINE__);
  watcher.fallback(torch::CppFunction::makeFromBoxedFunction<watch>());
  static torch::Library shapes(torch::Library::IMPL, "aten", DispatchKey::Meta, __FILE__, __LINE__);
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findOp(name);
    const auto has = [&](DispatchKey key) { return op->hasKernelForDispatchKey(key); };
    if (name.name.starts_with("aten::") && has(DispatchKey::CPU) && !has(DispatchKey::Meta))
      shapes.impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<shapes_from_cpu>());
  }
}

}  // namespace

void complete_meta_device() {
  static std::once_flag once;
  std::call_once(once, register_kernels);
}

StrictMetaDevice::StrictMetaDevice()
    : earlier_reads_(counts().reads), earlier_launches_(counts().launches), watching_(kWatch) {
  complete_meta_device();
}

int64_t StrictMetaDevice::reads() const { return counts().reads - earlier_reads_; }

int64_t StrictMetaDevice::launches() const { return counts().launches - earlier_launches_; }

}  // namespace graft::testing
