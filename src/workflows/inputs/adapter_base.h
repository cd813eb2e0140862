// Keeps an adapter on the base that it was trained against, unless the user asks for another.
#pragma once

#include "formats/peft.h"
#include "options/option.h"

namespace graft::workflows {

// The base that an adapter is about to be put on, and what the user has said about it.
struct BaseInUse {
  std::string name;
  formats::WeightsIdentity weights;
  bool nf4 = false;
  bool quantization_was_chosen = false;      // The user chose the quantisation, which overrules the adapter's.
  bool may_differ = false;                   // The user accepts other weights than the adapter's own base.
  std::string_view four_bit_format = "NF4";  // The format's name, if the base is quantised.
};

Option allow_different_base_option(bool& target);

// Returns "FP4" for a model that is stored in that format. Otherwise returns "NF4", the format that Graft quantises to.
std::string_view four_bit_format_of(const fs::path& model_folder);

// Whether the base was in NF4 while the adapter in this folder trained. Empty if nothing says, as with other tools'
// adapters.
std::optional<bool> trained_on_nf4(const fs::path& adapter);

// Throws an InputError if the adapter in this folder was trained against other weights or another quantisation, and
// the user hasn't asked for that. If they have, returns a description of the difference.
std::optional<std::string> check_adapter_base(const fs::path& adapter, const BaseInUse& base);

}  // namespace graft::workflows
