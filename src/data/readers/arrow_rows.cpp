// Parquet and Arrow files, both of which Arrow reads as batches of columns.
#include <arrow/array.h>
#include <arrow/extension_type.h>
#include <arrow/io/memory.h>
#include <arrow/ipc/reader.h>
#include <arrow/memory_pool.h>
#include <arrow/record_batch.h>
#include <arrow/scalar.h>
#include <arrow/util/float16.h>
#include <arrow/util/utf8.h>
#include <parquet/arrow/reader.h>
#include <parquet/arrow/schema.h>
#include <parquet/exception.h>

#include <charconv>
#include <cmath>
#include <numeric>

#include "base/error.h"
#include "data/readers/formats.h"
#include "data/readers/unusable.h"

namespace graft::data {
namespace {

constexpr int64_t kBatchRows = 1024;
// Columns are read from all over the file, so the pages of the whole file are released together, which takes time in
// proportion to its size. They are therefore released only once in every 1 + size / kQuicklyReleased batches.
constexpr size_t kQuicklyReleased = 256 << 20;

Json convert(const arrow::Array& array, int64_t index);

template <class Array>
const Array& as(const arrow::Array& array) {
  return static_cast<const Array&>(array);
}

// Older writers store text as plain bytes, and no writer has to validate its strings as UTF-8.
Json text_or_unusable(std::string_view bytes) { return arrow::util::ValidateUTF8(bytes) ? Json(bytes) : unusable(); }

// Converts through the shortest decimal form, so that 0.1f is 0.1. NaN is how data frames write a missing value.
template <class Real>
Json convert_real(Real value) {
  if (!std::isfinite(value)) return nullptr;
  const std::string digits = fmt::to_string(value);
  double result = 0;
  std::from_chars(digits.data(), digits.data() + digits.size(), result);
  return result;
}

// Returns the value as Arrow prints it: "2024-03-01", "12:30:00.250" or "1.50".
Json spelled_by_arrow(const arrow::Array& array, int64_t index) {
  const auto scalar = array.GetScalar(index);
  return scalar.ok() ? Json((*scalar)->ToString()) : unusable();
}

// Drops a fraction of a second that is all zeros, since it only reflects the column's unit. A timestamp with a time
// zone is given in UTC, with a Z.
Json convert_time(const arrow::Array& array, int64_t index) {
  Json value = spelled_by_arrow(array, index);
  if (!value.is_string()) return value;
  auto& text = value.get_ref<std::string&>();
  const size_t point = std::min(text.find('.'), text.size());
  const size_t end = std::min(text.find_first_not_of(".0", point), text.size());
  if (end == text.size() || text[end] == 'Z') text.erase(point, end - point);
  return value;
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
    case Type::HALF_FLOAT:
      return convert_real(arrow::util::Float16::FromBits(as<arrow::HalfFloatArray>(array).Value(index)).ToFloat());
    case Type::FLOAT:  return convert_real(as<arrow::FloatArray>(array).Value(index));
    case Type::DOUBLE: return convert_real(as<arrow::DoubleArray>(array).Value(index));
    case Type::DECIMAL32:
    case Type::DECIMAL64:
    case Type::DECIMAL128:
    case Type::DECIMAL256:
    case Type::DATE32:
    case Type::DATE64:          return spelled_by_arrow(array, index);
    case Type::TIME32:
    case Type::TIME64:
    case Type::TIMESTAMP:       return convert_time(array, index);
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
      const int64_t code = coded.GetValueIndex(index);  // The index is unchecked, and the file may be damaged.
      return code >= 0 && code < coded.dictionary()->length() ? convert(*coded.dictionary(), code) : unusable();
    }
    case Type::FIXED_SIZE_BINARY: return text_or_unusable(as<arrow::FixedSizeBinaryArray>(array).GetView(index));
    default: return unusable(fmt::format("is of the type {}, which has no text; store it as text", array.type()->name()));
  }
  // clang-format on
}

void add_leaves(const parquet::arrow::SchemaField& field, std::vector<int>& leaves) {
  if (field.is_leaf()) leaves.push_back(field.column_index);
  for (const parquet::arrow::SchemaField& child : field.children) add_leaves(child, leaves);
}

class BatchRows : public RowReader {
 public:
  BatchRows(FileBytes file, std::string_view format) : file_(std::move(file)), format_(format) {
    arrow::util::InitializeUTF8();
  }

  std::optional<Row> next() override {
    while (in_batch_ == batch_rows_) {
      arrays_.clear();
      if (++batch_number_ % (1 + file_.bytes().size() / kQuicklyReleased) == 0) file_.release();
      std::shared_ptr<arrow::RecordBatch> batch;
      guarded([&] { batch = read_batch(); });
      if (!batch) return std::nullopt;
      arrays_ = batch->columns();
      batch_rows_ = batch->num_rows();
      in_batch_ = 0;
    }
    Row row{object_for(columns_.size()), fmt::format("{} (row {})", file_.name(), ++rows_)};
    int read = 0;
    for (const auto& [name, wanted] : columns_) {
      append_member(row.columns, name, wanted ? convert(*arrays_[read++], in_batch_) : Json());
    }
    ++in_batch_;
    return row;
  }

 protected:
  // Returns the next batch, validated and with only the wanted columns, or null at the end.
  virtual std::shared_ptr<arrow::RecordBatch> read_batch() = 0;

  // Returns whether the column is wanted.
  bool add_column(const std::string& name, const ReadOptions& reading) {
    return columns_.emplace_back(name, !reading.ignores(name)).second;
  }

  std::shared_ptr<arrow::io::BufferReader> input() const {
    return std::make_shared<arrow::io::BufferReader>(std::make_shared<arrow::Buffer>(file_.bytes()));
  }

  void guarded(const std::function<void()>& step) const {
    try {
      step();
    } catch (const parquet::ParquetException& error) {
      const std::string_view cause = error.what();
      throw InputError("{}: can't be read as {}, so it may be damaged or cut short: {}", file_.name(), format_,
                       cause.substr(0, cause.find('\n')));
    }
  }

 private:
  FileBytes file_;
  std::string_view format_;
  std::vector<std::pair<std::string, bool>> columns_;
  arrow::ArrayVector arrays_;
  size_t batch_number_ = 0;
  int64_t batch_rows_ = 0;
  int64_t in_batch_ = 0;
  int64_t rows_ = 0;
};

class ParquetRows : public BatchRows {
 public:
  ParquetRows(FileBytes file, const ReadOptions& reading) : BatchRows(std::move(file), "Parquet") {
    guarded([&] { open(reading); });
  }

 private:
  void open(const ReadOptions& reading) {
    // This uses the system's allocator, because Arrow's own would keep its pages for the whole run.
    parquet::ReaderProperties file_properties(arrow::system_memory_pool());
    file_properties.set_page_checksum_verification(true);
    parquet::ArrowReaderProperties properties(/*use_threads=*/false);
    properties.set_pre_buffer(false);  // Pre-buffering would start Arrow's I/O threads.
    properties.set_batch_size(kBatchRows);

    parquet::arrow::FileReaderBuilder builder;
    PARQUET_THROW_NOT_OK(builder.Open(input(), file_properties));
    PARQUET_THROW_NOT_OK(builder.memory_pool(arrow::system_memory_pool())->properties(properties)->Build(&reader_));

    std::vector<int> leaves;
    for (const parquet::arrow::SchemaField& field : reader_->manifest().schema_fields) {
      if (add_column(field.field->name(), reading)) add_leaves(field, leaves);
    }
    std::vector<int> row_groups(reader_->num_row_groups());
    std::iota(row_groups.begin(), row_groups.end(), 0);
    PARQUET_ASSIGN_OR_THROW(batches_, reader_->GetRecordBatchReader(row_groups, leaves));
  }

  std::shared_ptr<arrow::RecordBatch> read_batch() override {
    PARQUET_ASSIGN_OR_THROW(auto batch, batches_->Next());
    if (batch) PARQUET_THROW_NOT_OK(batch->Validate());
    return batch;
  }

  std::unique_ptr<parquet::arrow::FileReader> reader_;
  std::unique_ptr<arrow::RecordBatchReader> batches_;
};

// Reads Arrow's IPC file format (Feather), or its stream format, which the `datasets` library saves.
class ArrowRows : public BatchRows {
 public:
  ArrowRows(FileBytes file, bool is_stream, const ReadOptions& reading) : BatchRows(std::move(file), "Arrow") {
    guarded([&] { open(is_stream, reading); });
  }

 private:
  void open(bool is_stream, const ReadOptions& reading) {
    const arrow::ipc::IpcReadOptions options{.memory_pool = arrow::system_memory_pool(), .use_threads = false};
    if (is_stream) {
      PARQUET_ASSIGN_OR_THROW(stream_, arrow::ipc::RecordBatchStreamReader::Open(input(), options));
    } else {
      PARQUET_ASSIGN_OR_THROW(indexed_, arrow::ipc::RecordBatchFileReader::Open(input(), options));
    }
    const auto schema = is_stream ? stream_->schema() : indexed_->schema();
    for (int field = 0; field < schema->num_fields(); ++field) {
      if (add_column(schema->field(field)->name(), reading)) wanted_.push_back(field);
    }
  }

  std::shared_ptr<arrow::RecordBatch> read_batch() override {
    std::shared_ptr<arrow::RecordBatch> batch;
    if (stream_) {
      PARQUET_ASSIGN_OR_THROW(batch, stream_->Next());
    } else if (batches_read_ < indexed_->num_record_batches()) {
      PARQUET_ASSIGN_OR_THROW(batch, indexed_->ReadRecordBatch(batches_read_++));
    }
    if (!batch) return nullptr;
    PARQUET_THROW_NOT_OK(batch->Validate());
    PARQUET_ASSIGN_OR_THROW(batch, batch->SelectColumns(wanted_));
    PARQUET_THROW_NOT_OK(batch->ValidateFull());  // This checks the offsets, which may be damaged.
    return batch;
  }

  std::shared_ptr<arrow::RecordBatchReader> stream_;
  std::shared_ptr<arrow::ipc::RecordBatchFileReader> indexed_;
  int batches_read_ = 0;
  std::vector<int> wanted_;
};

}  // namespace

std::unique_ptr<RowReader> open_parquet_rows(FileBytes file, const ReadOptions& reading) {
  return std::make_unique<ParquetRows>(std::move(file), reading);
}

std::unique_ptr<RowReader> open_arrow_rows(FileBytes file, const ReadOptions& reading) {
  const bool is_stream = !file.bytes().starts_with("ARROW1");
  return std::make_unique<ArrowRows>(std::move(file), is_stream, reading);
}

}  // namespace graft::data
