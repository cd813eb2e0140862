// This undoes what export/gguf/slots.h describes.
#include "import/gguf_weights.h"

#include <fmt/ranges.h>

#include <charconv>
#include <set>

#include "export/gguf/slots.h"

namespace graft::importing {
namespace {

using exporting::gguf::Slot;

// Returns the number after `prefix` at the start of `name`, or -1.
int64_t block_named_in(std::string_view name, std::string_view prefix) {
  int64_t block = -1;
  if (name.starts_with(prefix)) std::from_chars(name.data() + prefix.size(), name.data() + name.size(), block);
  return block;
}

// ggml ignores axes of size 1, and converters differ in which they write.
std::vector<int64_t> squeezed(std::vector<int64_t> shape) {
  std::erase(shape, 1);
  return shape;
}

class GgufTensors final : public model::TensorSource {
 public:
  GgufTensors(GgufFile file, model::Config config)
      : file_(std::move(file)),
        config_(std::move(config)),
        architecture_(exporting::gguf::describe(config_)),
        outside_blocks_(exporting::gguf::slots_outside_blocks(config_)) {
    const Settings general = file_.settings_under("general");
    if (general.get<std::string>("architecture") != architecture_.name)
      general.refuse("architecture", "the file's other settings are those of " + architecture_.name);
  }

  bool has_weight(const std::string& module) const override {
    const auto slot = outside_blocks_.find(module);
    return slot != outside_blocks_.end() && file_.tensors.contains(slot->second.name + ".weight");
  }

  ops::Weight take_weight(const std::string& module, int64_t out, int64_t in, bool transposed) override {
    std::vector<Slot> slots = slots_for(module + ".weight");
    std::vector<ops::Weight> parts;
    for (Slot& slot : slots) {
      slot.transposed = false;
      parts.push_back(take(slot, {out, in}));
    }
    ops::Weight weight = joined(slots, parts, out);
    if (!slots[0].runs.empty()) weight = with_inputs_restored(weight, slots[0].runs);
    if (!transposed || weight.is_packed()) return weight;
    return ops::Weight::of(weight.values.t().contiguous(), /*transposed=*/true);
  }

  Tensor take_small(const std::string& name, at::IntArrayRef shape, float /*initial*/) override {
    std::vector<Slot> slots = slots_for(name);
    std::vector<ops::Weight> parts;
    for (Slot& slot : slots) {
      slot.transposed = false;
      const ops::Weight stored = take(slot, shape.vec());
      const int64_t rows = slot.outputs.defined() ? slot.outputs.numel() : shape[0];
      parts.push_back(ops::Weight::of(stored.expanded().reshape({rows, -1}).clone()));
      formats::release_pages(stored.values);
    }
    const Tensor values = joined(slots, parts, shape[0]).values.view(shape);
    return slots[0].negated_exp ? values.neg().log() : values - slots[0].offset;
  }

  // A tensor that is left would mean that llama.cpp computes something that Graft doesn't.
  formats::NamedTensors finish() override {
    for (const auto& [name, tensor] : file_.tensors) {
      if (!taken_.contains(name) && !is_unneeded(name))
        throw InputError("{}: has the tensor {}, for which Graft's {} has no place", file_.name, name, config_.family);
    }
    return {};
  }

 private:
  // Modules are taken block by block, so only one block's slots are kept.
  std::vector<Slot> slots_for(const std::string& tensor) {
    const int64_t block = block_named_in(tensor, config_.names.blocks + ".");
    if (block >= 0 && block != std::exchange(current_block_, block))
      of_block_ = exporting::gguf::slots_of_block(config_, architecture_, block);
    std::vector<Slot> slots = exporting::gguf::slots_for(block < 0 ? outside_blocks_ : of_block_, tensor);
    if (slots[0].scales.defined())
      throw InputError("{}: its head sizes are inconsistent with the attention scale that llama.cpp gives it",
                       file_.name);
    return slots;
  }

  // Returns the slot's rows in the file's order. `shape` is the whole module's.
  ops::Weight take(const Slot& slot, const std::vector<int64_t>& shape) {
    const auto found = file_.tensors.find(slot.name);
    if (found == file_.tensors.end()) throw InputError("{}: tensor {} is missing", file_.name, slot.name);
    const int64_t experts = slot.kind == Slot::Kind::kExpert ? config_.mixture.experts : 1;
    std::vector<int64_t> expected = slot.shape_in_file(shape);
    if (experts > 1) expected.insert(expected.begin(), experts);
    ops::Weight rows = found->second.rows;
    if (squeezed(found->second.shape) != squeezed(expected) || (shape.size() == 2 && rows.in != expected.back())) {
      throw InputError("{}: tensor {} has the shape {}, but the metadata calls for {}", file_.name, slot.name,
                       found->second.shape, expected);
    }
    taken_.insert(slot.name);
    rows.out /= experts;
    rows.values = rows.values.narrow(0, slot.expert * rows.out, rows.out);
    if (!slot.transposes_groups) return rows;
    return ops::Weight::of(rows.dense().view(expected).transpose(1, 2).flatten(0, 1).contiguous());
  }

  // Puts the rows of a module's slots in the module's order. They stay packed if they are all of one type.
  static ops::Weight joined(const std::vector<Slot>& slots, const std::vector<ops::Weight>& parts, int64_t out) {
    if (!slots[0].outputs.defined()) return parts[0];
    const auto type_of = [](const ops::Weight& part) {
      return part.encoding ? part.encoding->name : c10::toString(part.values.scalar_type());
    };
    const bool alike = type_of(parts.front()) == type_of(parts.back());
    ops::Weight whole{.out = out, .in = parts[0].in, .encoding = alike ? parts[0].encoding : nullptr};
    for (size_t i = 0; i < parts.size(); ++i) {
      const Tensor rows = alike ? parts[i].values : parts[i].expanded();
      if (i == 0) whole.values = rows.new_empty({out, rows.size(1)});
      whole.values.index_copy_(0, slots[i].outputs, rows);
      formats::release_pages(parts[i].values);
    }
    return whole;
  }

  // Packed columns can't be moved, since a run may be part of a block. So the encoding says where they are.
  static ops::Weight with_inputs_restored(ops::Weight weight, const std::vector<int64_t>& runs) {
    Slot inverse{.runs = std::vector<int64_t>(runs.size())};
    for (int64_t stored = 0; stored < std::ssize(runs); ++stored) inverse.runs[runs[stored]] = stored;
    if (!weight.encoding) return ops::Weight::of(inverse.arrange_inputs(weight.values));
    kernels::RowEncoding encoding = *weight.encoding;
    encoding.stored_runs = std::move(inverse.runs);
    weight.encoding = std::make_shared<const kernels::RowEncoding>(std::move(encoding));
    return weight;
  }

  // These are RoPE's tables, which the config holds; other towers; layers for speculative decoding; and the keys and
  // values of a block that borrows an earlier one's.
  bool is_unneeded(const std::string& name) const {
    const auto starts_with = [&](const std::string& prefix) { return name.starts_with(prefix); };
    const int64_t block = block_named_in(name, "blk.");
    if (block < 0) return std::ranges::any_of(std::array{"rope_f", "v.", "a.", "mm.", "mtp."}, starts_with);
    if (block >= config_.blocks) return true;
    return config_.attention_of(block).sharing == model::AttentionConfig::Sharing::kBorrows &&
           (starts_with(fmt::format("blk.{}.attn_k", block)) || starts_with(fmt::format("blk.{}.attn_v", block)));
  }

  GgufFile file_;
  model::Config config_;
  exporting::gguf::Architecture architecture_;
  exporting::gguf::Slots outside_blocks_, of_block_;
  int64_t current_block_ = -1;
  std::set<std::string> taken_;
};

}  // namespace

model::ModelSource open_gguf_model(GgufFile file, model::Config config) {
  auto tensors = std::make_unique<GgufTensors>(std::move(file), config);
  return {std::move(config), std::move(tensors)};
}

}  // namespace graft::importing
