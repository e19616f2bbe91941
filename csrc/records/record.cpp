#include "records/record.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "base/crc32c.h"
#include "base/errors.h"

namespace torchshards {
namespace {

bool write_all(int file, const void* data, size_t size, uint64_t offset, bool durable) {
  for (size_t done = 0; done < size;) {
    const ssize_t written = pwrite(file, static_cast<const char*>(data) + done, size - done,
                                   static_cast<off_t>(offset + done));
    if (written < 0 && errno != EINTR) return false;
    done += written < 0 ? 0 : static_cast<size_t>(written);
  }
  return !durable || fdatasync(file) == 0;
}

}  // namespace

void RecordPlace::throw_damaged(const char* cause) const {
  throw DataError(path + ": the record of key " + std::to_string(key) + ", at byte " +
                  std::to_string(offset) + ", " + cause +
                  ". Restore the file, or put that key again.");
}

void advise_record(const RecordPlace& place) {
  Advice advice;
  make_growing_file(place.path)->advise(place.offset, place.size, advice);
}

RecordHeader read_record(const RecordPlace& place, const MakeBuffer& make_buffer) {
  if (place.size < sizeof(RecordHeader)) place.throw_damaged("lies outside the file");
  uint8_t* record = nullptr;
  const MakeBuffer make_record = [&] { return record = make_buffer(); };
  if (!make_growing_file(place.path)->view(place.offset, place.size, &make_record).bytes) {
    place.throw_damaged(record ? "is cut short" : "lies outside the file");
  }
  return check_record(place, record);
}

RecordHeader check_record(const RecordPlace& place, const uint8_t* record) {
  if (place.size < sizeof(RecordHeader)) place.throw_damaged("is cut short");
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
    for (uint64_t& dimension : field.shape) {
      dimension = number(8);
      if (dimension > INT64_MAX || __builtin_mul_overflow(field.bytes, dimension, &field.bytes)) {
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

size_t lay_out_record(std::vector<RecordField>& fields, uint8_t* out) {
  size_t at = sizeof(RecordHeader);
  const auto put = [&](const void* data, size_t size) {
    if (out && size) std::memcpy(out + at, data, size);
    at += size;
  };
  const auto number = [&](uint64_t value, size_t width) {
    require(width == 8 || value >> 8 * width == 0,
            "a record has too many fields, or one is too large");
    put(&value, width);
  };
  number(fields.size(), 2);
  for (const RecordField& field : fields) {
    number(field.name.size(), 2);
    number(field.dtype.size(), 1);
    number(static_cast<uint8_t>(field.kind), 1);
    number(field.item_bytes, 4);
    number(field.shape.size(), 1);
    for (const uint64_t dimension : field.shape) number(dimension, 8);
    put(field.name.data(), field.name.size());
    put(field.dtype.data(), field.dtype.size());
  }
  for (RecordField& field : fields) {
    constexpr uint8_t kZeros[kRecordAlignment] = {};
    put(kZeros, -at % kRecordAlignment);
    field.offset = at;
    at += field.bytes;
  }
  return at;
}

void seal_record(uint8_t* record, size_t size, int64_t key, uint64_t body_bytes, uint32_t codec) {
  RecordHeader header{{'T', 'S', 'R', '1'}, 0, key, body_bytes, codec, 0};
  std::memcpy(record, &header, sizeof header);
  header.checksum = crc32c(record + 8, size - 8);
  std::memcpy(record, &header, sizeof header);
}

bool IndexEntry::is_intact() const {
  return checksum == crc32c(reinterpret_cast<const uint8_t*>(this), offsetof(IndexEntry, checksum));
}

int append_record(int data, int index, const uint8_t* record, size_t size, bool durable) {
  struct stat data_status, index_status;
  if (fstat(data, &data_status) != 0 || fstat(index, &index_status) != 0) return errno;
  if (data_status.st_nlink == 0 || index_status.st_nlink == 0) return ENOENT;

  // The new entry overwrites whatever an interrupted write left: part of an entry, or zeros.
  uint64_t place = index_status.st_size / sizeof(IndexEntry) * sizeof(IndexEntry);
  IndexEntry last = {};
  for (const IndexEntry zeros = {}; place; place -= sizeof last) {
    if (pread(index, &last, sizeof last, static_cast<off_t>(place - sizeof last)) < 0) return errno;
    if (std::memcmp(&last, &zeros, sizeof last) != 0) break;
  }
  if (place && !last.is_intact()) return EBADMSG;
  // The record goes after the last one that the index lists, even if the data file has lost that
  // one. Otherwise an old entry would point at the new record's bytes.
  const uint64_t end = std::max<uint64_t>(data_status.st_size, last.offset + last.size);
  RecordHeader header;
  std::memcpy(&header, record, sizeof header);
  IndexEntry entry{header.key, end + -end % kRecordAlignment, size, header.checksum, 0};
  entry.checksum = crc32c(reinterpret_cast<const uint8_t*>(&entry), offsetof(IndexEntry, checksum));
  const bool written = write_all(data, record, size, entry.offset, durable) &&
                       write_all(index, &entry, sizeof entry, place, durable);
  return written ? 0 : errno;
}

}  // namespace torchshards
