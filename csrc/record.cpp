#include "record.h"

#include <cstring>

#include "crc32c.h"
#include "errors.h"
#include "file_identity.h"

namespace torchshards {

void RecordPlace::throw_damaged(const char* cause) const {
  throw DataError(path + ": the record of key " + std::to_string(key) + ", at byte " +
                  std::to_string(offset) + ", " + cause +
                  ". Restore the file, or put that key again.");
}

RecordHeader read_record(const RecordPlace& place, const std::function<uint8_t*()>& make_room) {
  const OpenFile file(place.path);
  // Asking for the size is a system call, which only a size that could do harm is worth.
  const bool is_large = place.size > 1 << 24 || place.offset > uint64_t{1} << 62;
  if (place.size < sizeof(RecordHeader) ||
      (is_large && (place.offset > file.size() || place.size > file.size() - place.offset))) {
    place.throw_damaged("lies outside the file");
  }
  uint8_t* record = make_room();
  if (!file.read(place.offset, place.size, record)) place.throw_damaged("is cut short");
  RecordHeader header;
  std::memcpy(&header, record, sizeof header);
  if (std::memcmp(header.magic, "TSR1", 4) != 0 || header.codec > 1 ||
      header.checksum != crc32c(record + 8, place.size - 8)) {
    place.throw_damaged("fails its checksum");
  }
  if (header.key != place.key) place.throw_damaged("is another key's");
  return header;
}

void find_fields(const RecordPlace& place, const uint8_t* record, size_t size,
                 std::vector<RecordField>& fields) {
  size_t at = 0;
  const auto skip = [&](size_t count) {
    if (count > size - at) place.throw_damaged("has a field that runs past its end");
    return reinterpret_cast<const char*>(record) + (at += count) - count;
  };
  const auto number = [&](size_t width) {
    uint64_t value = 0;
    std::memcpy(&value, skip(width), width);
    return value;
  };
  skip(sizeof(RecordHeader));
  fields.resize(number(2));
  for (RecordField& field : fields) {
    const size_t name_bytes = number(2), dtype_bytes = number(1), kind = number(1);
    if (kind >= static_cast<size_t>(Kind::kCount))
      place.throw_damaged("has a field of no known kind");
    field.kind = static_cast<Kind>(kind);
    field.bytes = field.item_bytes = static_cast<uint32_t>(number(4));
    field.shape.resize(number(1));
    for (uint64_t& extent : field.shape) {
      extent = number(8);
      if (extent > INT64_MAX || __builtin_mul_overflow(field.bytes, extent, &field.bytes)) {
        place.throw_damaged("has a field of an impossible shape");
      }
    }
    field.name = {skip(name_bytes), name_bytes};
    field.dtype = {skip(dtype_bytes), dtype_bytes};
  }
  for (RecordField& field : fields) {
    skip(-at % kRecordAlignment);
    field.offset = at;
    skip(field.bytes);
  }
}

}  // namespace torchshards
