#include "shard.h"

#include "errors.h"

namespace torchshards {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "token files are little-endian");

Shard::Shard(std::shared_ptr<const File> file, uint32_t width, std::vector<uint64_t> run_offsets,
             const std::vector<uint64_t>& run_tokens, std::shared_ptr<const File> ends)
    : file_(std::move(file)),
      ends_(std::move(ends)),
      width_(width),
      run_offsets_(std::move(run_offsets)),
      run_starts_{0} {
  require(file_ != nullptr, "a shard needs a file");
  require(width == 2 || width == 4, "tokens are 2 or 4 bytes wide");
  require(run_offsets_.size() == run_tokens.size(), "each run needs an offset and a count");
  const uint64_t size = file_->size();
  for (size_t run = 0; run < run_tokens.size(); ++run) {
    if (run_offsets_[run] > size || run_tokens[run] > (size - run_offsets_[run]) / width ||
        run_tokens[run] > size / width - num_tokens()) {
      throw DataError(name() + ": its " + std::to_string(size) +
                      " bytes do not hold the tokens described for it. Restore the file.");
    }
    run_starts_.push_back(num_tokens() + run_tokens[run]);
  }
}

Shard Shard::with_ends(std::shared_ptr<const File> ends) const {
  Shard indexed = *this;
  indexed.ends_ = std::move(ends);
  return indexed;
}

void Shard::document_starts(Reader& reader, uint64_t first, uint64_t count, uint64_t* out) const {
  const uint64_t implied = first == 0;  // the index holds no entry for the first start
  const uint64_t bytes = (count + 1 - implied) * 8;
  out[0] = 0;
  reader.read(*ends_, (first + implied - 1) * 8, bytes,
              [&](const uint8_t* entries) { std::memcpy(out + implied, entries, bytes); });
  for (uint64_t i = 0; i < count; ++i) {
    if (out[i] > out[i + 1]) throw_bad_index(first + i);
  }
  const bool reaches_end = first + count == num_documents();
  if (reaches_end ? out[count] != num_tokens() : out[count] > num_tokens()) {
    throw_bad_index(first + count - (count > 0));
  }
}

uint64_t Shard::document_at(Reader& reader, uint64_t position) const {
  uint64_t base = 0;
  reader.read(*ends_, 0, ends_->size(), [&](const uint8_t* entries) {
    for (uint64_t left = num_documents(); left > 1; left -= left / 2) {
      const uint64_t half = left / 2;
      // Both candidates of the next round, so that its cache miss overlaps this one's.
      __builtin_prefetch(entries + (base + half / 2) * 8);
      __builtin_prefetch(entries + (base + half + half / 2) * 8);
      uint64_t end;
      std::memcpy(&end, entries + (base + half - 1) * 8, 8);
      base += end <= position ? half : 0;
    }
  });
  return base;
}

void Shard::throw_bad_index(uint64_t document) const {
  throw DataError(ends_->name() + ": the end of document " + std::to_string(document) +
                  " is out of order or disagrees with the " + std::to_string(num_tokens()) +
                  " tokens of " + name() + ". Restore the index, or prepare the corpus again.");
}

}  // namespace torchshards
