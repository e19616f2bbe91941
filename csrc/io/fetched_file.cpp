// Remote and compressed files, which are read through their pieces in the local cache.
#include <algorithm>

#include "base/errors.h"
#include "io/file.h"

namespace torchshards {
namespace {

class FetchedFile final : public File {
 public:
  FetchedFile(std::string name, Pieces pieces)
      : File(std::move(name), pieces.size, /*is_addressable=*/false), pieces_(std::move(pieces)) {}

  void advise(uint64_t offset, uint64_t size, Advice& advice) const override {
    const uint64_t end = offset + size;
    uint64_t number = offset / pieces_.stride;
    if (advice.last_piece.handle == pieces_.handle && advice.last_piece.number + 1 == number &&
        ends_in_previous_piece(number, end)) {
      --number;
    }
    for (uint64_t at = offset; at < end; at = pieces_.end(number++)) {
      advice.last_piece = {pieces_.handle, number};
      if (advice.on_piece) {
        advice.on_piece(pieces_, number);
      } else {
        pieces::want(pieces_, number, nullptr);
      }
      if (const auto mapping = advice.from_disk ? pieces::if_cached(pieces_, number) : nullptr) {
        mapping->advise(at - pieces_.start(number), std::min(end, pieces_.end(number)) - at);
      }
    }
  }

  View view(uint64_t offset, uint64_t size, const MakeBuffer* make_buffer) const override {
    uint64_t number = offset / pieces_.stride;
    if (offset + size > pieces_.end(number)) {
      return make_buffer ? join_pieces(offset, size, (*make_buffer)()) : View{};
    }
    std::shared_ptr<const Mapping> mapping = pieces::if_intact(pieces_, number, offset, size);
    if (!mapping && !make_buffer) return {};
    if (!mapping && ends_in_previous_piece(number, offset + size)) {
      mapping = pieces::if_intact(pieces_, number - 1, offset, size);
      if (mapping) --number;
    }
    if (!mapping) mapping = pieces::wait_for_intact(pieces_, number, offset, size);
    return {mapping->data + (offset - pieces_.start(number)), std::move(mapping)};
  }

 private:
  // A row can consist of several ranges. Its later ones may lie wholly in the overlap of the piece
  // that it started in, and then no further piece has to be fetched.
  bool ends_in_previous_piece(uint64_t number, uint64_t end) const {
    return number > 0 && end <= pieces_.end(number - 1);
  }

  View join_pieces(uint64_t offset, uint64_t size, uint8_t* buffer) const {
    const uint64_t end = offset + size;
    for (uint64_t at = offset, number = offset / pieces_.stride; at < end;
         at = pieces_.end(number++)) {
      const uint64_t count = std::min(end, pieces_.end(number)) - at;
      const auto mapping = pieces::wait_for_intact(pieces_, number, at, count);
      const uint8_t* from = mapping->data + (at - pieces_.start(number));
      uint8_t* to = buffer + (at - offset);
      if (!mapping->read_guarded([&] { std::memcpy(to, from, count); })) return {};
    }
    return {buffer};
  }

  const Pieces pieces_;
};

}  // namespace

std::shared_ptr<File> make_fetched_file(std::string name, Pieces pieces) {
  require(!pieces.are_decoded() && pieces.stride > 0 &&
              std::max({pieces.size, pieces.stride, pieces.overlap}) < 1ull << 62,
          "piece size out of range");
  return std::make_shared<FetchedFile>(std::move(name), std::move(pieces));
}

}  // namespace torchshards
