#include "model/families/quantized.h"

#include "base/spelling.h"

namespace graft::model::families {
namespace {

using Method = StoredQuantization::Method;

std::string other_formats() {
  return fmt::format(
      "bitsandbytes' NF4 and FP4, fp8, mxfp4 and GGUF files are. Take the model in one of those, or the unquantised "
      "model "
      "with {}",
      spell("method", "qlora"));
}

StoredQuantization read_bitsandbytes(const Settings& settings) {
  if (settings.get("load_in_8bit", false)) settings.refuse("load_in_8bit", other_formats());
  const auto type = settings.get<std::string>("bnb_4bit_quant_type", "fp4");
  if (type != "nf4" && type != "fp4") settings.refuse("bnb_4bit_quant_type", other_formats());
  return {type == "nf4" ? "NF4" : "FP4", Method::kBitsAndBytes};
}

StoredQuantization read_fp8(const Settings& settings) {
  StoredQuantization fp8{"FP8", Method::kFp8};
  if (!settings.has("weight_block_size")) return fp8;
  const Json& block = settings.json()["weight_block_size"];
  const auto is_size = [](const Json& each) { return each.is_number_integer() && each > 0 && each < 1 << 30; };
  settings.require(block.is_array() && block.size() == 2 && std::ranges::all_of(block, is_size), "weight_block_size",
                   "a list of two sizes");
  block.get_to(fp8.fp8_block);
  return fp8;
}

}  // namespace

StoredQuantization read_quantization(const Settings& settings) {
  // MLX names no method, and neither did the first versions of bitsandbytes.
  if (!settings.has("quant_method") && settings.has("group_size"))
    throw InputError("{}: MLX's quantisation isn't supported; {}", settings.place(), other_formats());
  const auto method = settings.get<std::string>("quant_method", "bitsandbytes");
  if (method == "bitsandbytes") return read_bitsandbytes(settings);
  if (method == "fp8") return read_fp8(settings);
  if (method == "mxfp4") return {"MXFP4", Method::kMxfp4};
  if (method == "gguf") return {settings.get<std::string>("file_type"), Method::kGguf};
  settings.refuse("quant_method", other_formats());
}

}  // namespace graft::model::families
