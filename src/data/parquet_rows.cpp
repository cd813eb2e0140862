// The only file that includes Arrow.
#include <arrow/array.h>
#include <arrow/extension_type.h>
#include <arrow/memory_pool.h>
#include <arrow/record_batch.h>
#include <arrow/util/utf8.h>
#include <parquet/arrow/reader.h>
#include <parquet/arrow/schema.h>
#include <parquet/exception.h>

#include <charconv>
#include <cmath>
#include <numeric>

#include "base/error.h"
#include "data/rows.h"

namespace graft::data {
namespace {

constexpr int64_t kBatchRows = 1024;
constexpr int64_t kReadBufferBytes = 1 << 20;

Json convert(const arrow::Array& array, int64_t index);

Json unusable() { return Json::binary({}); }

template <class Array>
const Array& as(const arrow::Array& array) {
  return static_cast<const Array&>(array);
}

// Older writers store text as plain bytes, and none is bound to check its strings.
Json text_or_unusable(std::string_view bytes) { return arrow::util::ValidateUTF8(bytes) ? Json(bytes) : unusable(); }

// By way of its shortest decimal form, so that 0.1f is 0.1. NaN is how data frames write a missing value.
template <class Real>
Json convert_real(Real value) {
  if (!std::isfinite(value)) return nullptr;
  const std::string digits = fmt::to_string(value);
  double result = 0;
  std::from_chars(digits.data(), digits.data() + digits.size(), result);
  return result;
}

template <class Lists>
Json convert_list(const Lists& lists, int64_t index) {
  Json list = Json::array();
  const int64_t first = lists.value_offset(index);
  for (int64_t item = 0; item < lists.value_length(index); ++item) {
    list.push_back(convert(*lists.values(), first + item));
  }
  return list;
}

// A Parquet struct has the fields of every row in the file, null where this row had none: those are left out.
Json convert_struct(const arrow::StructArray& structs, int64_t index) {
  Json object = object_for(structs.num_fields());
  for (int field = 0; field < structs.num_fields(); ++field) {
    Json value = convert(*structs.field(field), index);
    if (!value.is_null()) append_member(object, structs.type()->field(field)->name(), std::move(value));
  }
  return object;
}

Json convert_map(const arrow::MapArray& maps, int64_t index) {
  Json object = object_for(maps.value_length(index));
  for (int64_t entry = maps.value_offset(index); entry < maps.value_offset(index + 1); ++entry) {
    const Json key = convert(*maps.keys(), entry);
    object[key.is_string() ? key.get<std::string>() : key.dump()] = convert(*maps.items(), entry);
  }
  return object;
}

Json convert(const arrow::Array& array, int64_t index) {
  using Type = arrow::Type;
  if (array.type_id() == Type::NA || array.IsNull(index)) return nullptr;
  // clang-format off
  switch (array.type_id()) {
    case Type::BOOL:   return as<arrow::BooleanArray>(array).Value(index);
    case Type::INT8:   return as<arrow::Int8Array>(array).Value(index);
    case Type::INT16:  return as<arrow::Int16Array>(array).Value(index);
    case Type::INT32:  return as<arrow::Int32Array>(array).Value(index);
    case Type::INT64:  return as<arrow::Int64Array>(array).Value(index);
    case Type::UINT8:  return as<arrow::UInt8Array>(array).Value(index);
    case Type::UINT16: return as<arrow::UInt16Array>(array).Value(index);
    case Type::UINT32: return as<arrow::UInt32Array>(array).Value(index);
    case Type::UINT64: return as<arrow::UInt64Array>(array).Value(index);
    case Type::FLOAT:  return convert_real(as<arrow::FloatArray>(array).Value(index));
    case Type::DOUBLE: return convert_real(as<arrow::DoubleArray>(array).Value(index));
    case Type::STRING:
    case Type::BINARY:          return text_or_unusable(as<arrow::BinaryArray>(array).GetView(index));
    case Type::LARGE_STRING:
    case Type::LARGE_BINARY:    return text_or_unusable(as<arrow::LargeBinaryArray>(array).GetView(index));
    case Type::STRING_VIEW:
    case Type::BINARY_VIEW:     return text_or_unusable(as<arrow::BinaryViewArray>(array).GetView(index));
    case Type::LIST:            return convert_list(as<arrow::ListArray>(array), index);
    case Type::LARGE_LIST:      return convert_list(as<arrow::LargeListArray>(array), index);
    case Type::FIXED_SIZE_LIST: return convert_list(as<arrow::FixedSizeListArray>(array), index);
    case Type::STRUCT:          return convert_struct(as<arrow::StructArray>(array), index);
    case Type::MAP:             return convert_map(as<arrow::MapArray>(array), index);
    case Type::EXTENSION:       return convert(*as<arrow::ExtensionArray>(array).storage(), index);
    case Type::DICTIONARY: {
      const auto& coded = as<arrow::DictionaryArray>(array);
      const int64_t code = coded.GetValueIndex(index);  // Straight from the file, which may be damaged.
      return code >= 0 && code < coded.dictionary()->length() ? convert(*coded.dictionary(), code) : unusable();
    }
    default: return unusable();
  }
  // clang-format on
}

void add_leaves(const parquet::arrow::SchemaField& field, std::vector<int>& leaves) {
  if (field.is_leaf()) leaves.push_back(field.column_index);
  for (const parquet::arrow::SchemaField& child : field.children) add_leaves(child, leaves);
}

class ParquetRows : public RowReader {
 public:
  ParquetRows(const fs::path& path, const WantsColumn& wants) : file_(path.string()) {
    guarded([&] { open(wants); });
  }

  std::optional<Row> next() override {
    while (!batch_ || in_batch_ == batch_->num_rows()) {
      guarded([&] { read_batch(); });
      if (!batch_) return std::nullopt;
    }
    Row row{object_for(columns_.size()), fmt::format("{} (row {})", file_, ++rows_)};
    int read = 0;
    for (const auto& [name, wanted] : columns_) {
      append_member(row.columns, name, wanted ? convert(*batch_->column(read++), in_batch_) : Json());
    }
    ++in_batch_;
    return row;
  }

 private:
  struct Column {
    std::string name;
    bool wanted;
  };

  void guarded(const std::function<void()>& step) const {
    try {
      step();
    } catch (const parquet::ParquetException& error) {
      const std::string_view cause = error.what();
      throw InputError("{}: can't be read as Parquet, so it may be damaged or cut short: {}", file_,
                       cause.substr(0, cause.find('\n')));
    }
  }

  void open(const WantsColumn& wants) {
    arrow::util::InitializeUTF8();
    // The system's allocator, as Arrow's own would keep its pages for the whole run.
    parquet::ReaderProperties file_properties(arrow::system_memory_pool());
    file_properties.set_page_checksum_verification(true);
    file_properties.enable_buffered_stream();
    file_properties.set_buffer_size(kReadBufferBytes);
    parquet::ArrowReaderProperties properties(/*use_threads=*/false);
    properties.set_pre_buffer(false);  // It would start Arrow's I/O threads.
    properties.set_batch_size(kBatchRows);

    parquet::arrow::FileReaderBuilder builder;
    PARQUET_THROW_NOT_OK(builder.OpenFile(file_, /*memory_map=*/false, file_properties));
    PARQUET_THROW_NOT_OK(builder.memory_pool(arrow::system_memory_pool())->properties(properties)->Build(&reader_));

    std::vector<int> leaves;
    for (const parquet::arrow::SchemaField& field : reader_->manifest().schema_fields) {
      columns_.push_back({field.field->name(), wants(field.field->name())});
      if (columns_.back().wanted) add_leaves(field, leaves);
    }
    std::vector<int> row_groups(reader_->num_row_groups());
    std::iota(row_groups.begin(), row_groups.end(), 0);
    PARQUET_ASSIGN_OR_THROW(batches_, reader_->GetRecordBatchReader(row_groups, leaves));
  }

  void read_batch() {
    in_batch_ = 0;
    PARQUET_THROW_NOT_OK(batches_->ReadNext(&batch_));
    if (batch_) PARQUET_THROW_NOT_OK(batch_->Validate());
  }

  std::string file_;
  std::vector<Column> columns_;
  std::unique_ptr<parquet::arrow::FileReader> reader_;
  std::unique_ptr<arrow::RecordBatchReader> batches_;
  std::shared_ptr<arrow::RecordBatch> batch_;
  int64_t in_batch_ = 0;
  int64_t rows_ = 0;
};

}  // namespace

std::unique_ptr<RowReader> open_parquet_rows(const fs::path& path, const WantsColumn& wants) {
  return std::make_unique<ParquetRows>(path, wants);
}

}  // namespace graft::data
