// Megatron's command line, as a pretraining spec.
#pragma once

#include "workflows/pretrain/spec.h"

namespace graft::megatron {

// Parse the command line into options(), and then take spec().
class Flags {
 public:
  // The spec's options with Megatron's other spellings, and those of its flags that Graft only checks or accepts.
  Options options();
  static std::vector<Precedence> precedences();

  // Throws an InputError for flags that contradict each other, and resolves those that are synonyms for another option.
  workflows::PretrainSpec spec() const;

 private:
  void declare_without_effect(Options& options);
  void check_tokenizer() const;

  workflows::PretrainSpec given_;
  std::string tokenizer_type_;
  bool unused_switch_ = false;
  std::string unused_value_;
};

}  // namespace graft::megatron
