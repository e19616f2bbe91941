// One record of a cache: writing, reading and checking it. See docs/formats.md.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "io/file.h"

namespace torchshards {

struct RecordHeader {
  char magic[4];
  uint32_t checksum;  // CRC-32C of the rest of the record
  int64_t key;
  uint64_t body_bytes;  // before compression
  uint32_t codec;       // 0 for none, 1 for zstd
  uint32_t zero;
};
constexpr size_t kRecordAlignment = 64;

// In the order of Kind in torchshards/records/codec.py.
enum class Kind : uint8_t { kTensor, kArray, kScalar, kText, kBytes, kNumpyScalar, kList, kCount };

struct RecordField {
  std::string_view name, dtype;
  Kind kind;
  uint32_t item_bytes;
  std::vector<uint64_t> shape;
  size_t offset, bytes;  // where its values lie in the record
};

// Where a record lies, for reading it and for naming it in errors.
struct RecordPlace {
  const std::string& path;
  int64_t key;
  uint64_t offset, size;

  [[noreturn]] void throw_damaged(const char* cause) const;
};

// Starts reading a record from disk, and does not wait.
void advise_record(const RecordPlace& place);
// Reads a record into a buffer of `place.size` bytes, checks it, and returns its header. A size
// from a damaged index cannot exhaust memory: `make_buffer` is not called for a huge, impossible
// one.
RecordHeader read_record(const RecordPlace& place, const MakeBuffer& make_buffer);
// Checks the `place.size` bytes of a record that was read another way, and returns its header.
RecordHeader check_record(const RecordPlace& place, const uint8_t* record);
// Parses the table of fields of a record that is not compressed.
void find_fields(const RecordPlace& place, const uint8_t* record, size_t size,
                 std::vector<RecordField>& fields);

// Sets each field's offset and returns the record's size. Unless `out` is null, it also writes the
// table of fields there. The caller then copies each field's values and calls seal_record().
size_t lay_out_record(std::vector<RecordField>& fields, uint8_t* out);
// Writes the header, with the checksum of the finished record.
void seal_record(uint8_t* record, size_t size, int64_t key, uint64_t body_bytes, uint32_t codec);

struct IndexEntry {
  int64_t key;
  uint64_t offset, size;
  uint32_t record_checksum, checksum;

  bool is_intact() const;
};

// Appends a record to a data file and its entry to the index. The caller holds their lock. Returns
// 0 or an errno, which is ENOENT for a deleted file and EBADMSG for a damaged index.
int append_record(int data, int index, const uint8_t* record, size_t size, bool durable);

}  // namespace torchshards
