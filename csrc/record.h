// One record of a cache: reading it, checking it and finding its fields. See docs/formats.md.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace torchshards {

struct RecordHeader {
  char magic[4];
  uint32_t checksum;  // of all that follows it
  int64_t key;
  uint64_t body_bytes;  // before compression
  uint32_t codec;       // 0 for none, 1 for zstd
  uint32_t zero;
};
constexpr size_t kRecordAlignment = 64;

// In the order of Kind in torchshards/records/codec.py.
enum class Kind : uint8_t { kTensor, kArray, kScalar, kText, kBytes, kNumpyScalar, kCount };

struct RecordField {
  std::string_view name, dtype;
  Kind kind;
  uint32_t item_bytes;
  std::vector<uint64_t> shape;
  size_t offset, bytes;  // in the record
};

// Where a record lies, for reading it and for naming it in errors.
struct RecordPlace {
  const std::string& path;
  int64_t key;
  uint64_t offset, size;

  [[noreturn]] void throw_damaged(const char* cause) const;
};

// Checks that the file holds it, and only then calls `make_room`. Gives the header.
RecordHeader read_record(const RecordPlace& place, const std::function<uint8_t*()>& make_room);
// Of a record that is not compressed.
void find_fields(const RecordPlace& place, const uint8_t* record, size_t size,
                 std::vector<RecordField>& fields);

}  // namespace torchshards
