// One record of a cache: writing, reading and checking it. See docs/formats.md.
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

// Sets each field's offset, and gives the record's size. `out` may be null, to learn only those.
// The caller copies the fields' bytes to their offsets, and then seals it.
size_t lay_out_record(std::vector<RecordField>& fields, uint8_t* out);
// Writes the header.
void seal_record(uint8_t* record, size_t size, int64_t key, uint64_t body_bytes, uint32_t codec);

struct IndexEntry {
  int64_t key;
  uint64_t offset, size;
  uint32_t record_checksum, checksum;

  bool is_intact() const;
};

// To a shard whose lock the caller holds. Gives 0 or an errno, which is ENOENT for a deleted file
// and EBADMSG for a damaged index.
int append_record(int data, int index, const uint8_t* record, size_t size, bool durable);

}  // namespace torchshards
