#include "tokens/shard.h"

#include "base/errors.h"
#include "tokens/scan.h"

namespace torchshards {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "token files are little-endian");

Shard::Shard(std::shared_ptr<const File> file, TokenType type, std::vector<uint64_t> run_offsets,
             const std::vector<uint64_t>& run_tokens, std::shared_ptr<const Index> index,
             uint64_t block_bytes)
    : file_(std::move(file)), index_(std::move(index)), type_(type), block_bytes_(block_bytes) {
  require(file_ != nullptr, "a shard needs a file");
  require(type.width && type.width <= 8 && 8 % type.width == 0, "tokens are 1, 2, 4 or 8 bytes");
  require(run_offsets.size() == run_tokens.size(), "each run needs an offset and a count");
  require(block_bytes > 0 && block_bytes <= INT64_MAX, "block size out of range");
  std::vector<uint64_t> starts{0};
  starts.reserve(run_tokens.size() + 1);
  uint64_t reached = 0;
  for (size_t run = 0; run < run_tokens.size(); ++run) {
    if (run_offsets[run] < reached || run_offsets[run] > file_->size() ||
        run_tokens[run] > (file_->size() - run_offsets[run]) / type.width) {
      throw DataError(
          name() + ": its " + std::to_string(file_->size()) +
          " bytes do not hold the tokens described for it, in order. Restore the file.");
    }
    reached = run_offsets[run] + run_tokens[run] * type.width;
    starts.push_back(num_tokens_ += run_tokens[run]);
  }
  if (!run_offsets.empty()) offset_ = run_offsets[0];
  if (!run_offsets.empty() && reached != offset_ + num_tokens_ * type.width) {
    runs_ = std::make_shared<Runs>(
        Runs{SortedNumbers(std::move(run_offsets)), SortedNumbers(std::move(starts))});
  }
}

Shard Shard::with_index(std::shared_ptr<const Index> index) const {
  Shard indexed = *this;
  indexed.index_ = std::move(index);
  return indexed;
}

void Shard::set_sha256(std::string sha256, ZeroCheck::Tally intact_bytes) {
  require(type_.width >= 2, "only shards of prepared corpora have checksums");
  zero_check_ = std::make_shared<ZeroCheck>(std::move(sha256), std::move(intact_bytes));
}

void Shard::add_loss_mask(std::shared_ptr<const LossMask> mask) {
  require(mask && mask->num_tokens() == num_tokens_, "a mask needs a flag for each token");
  loss_masks_.push_back(std::move(mask));
}

void Shard::check_zeros(Reader& reader, uint64_t offset, uint64_t size) const {
  // A run of zeros may begin or end just inside these bytes, so a little more is read.
  const uint64_t before = std::min(offset, ZeroCheck::kRunBytes);
  const uint64_t wider =
      std::min(before + size + ZeroCheck::kRunBytes, file().size() - offset + before);
  uint64_t probed = 0;
  bool has_run = false;
  reader.read(file(), offset - before, wider, [&](const uint8_t* bytes) {
    has_run = ZeroCheck::any_probe(size, type_.width, [&](uint64_t probe) {
      probed = probe;
      return ZeroCheck::is_in_run(bytes + before + probe, bytes, bytes + wider);
    });
  });
  if (has_run) zero_check_->confirm(file(), offset + probed);
}

template <class Use>
void Shard::read(Reader& reader, uint64_t offset, uint64_t count, Use&& use) const {
  const uint64_t size = count * type().width;
  bool has_zero = false;
  reader.read(file(), offset, size, [&](const uint8_t* from) {
    use(from);
    has_zero = zero_check_ && ZeroCheck::any_probe(size, type_.width, [&](uint64_t probe) {
                 return from[probe] == 0 && from[probe + 1] == 0;
               });
  });
  if (has_zero && !zero_check_->is_trusted()) check_zeros(reader, offset, size);
}

size_t Shard::find(Reader& reader, uint64_t offset, uint64_t count, uint32_t id,
                   uint16_t* places) const {
  size_t hits = 0;
  read(reader, offset, count, [&](const uint8_t* from) {
    uint16_t* next = places;
    for_each_match(from, type(), count, id,
                   [&](uint64_t i) { *next++ = static_cast<uint16_t>(i); });
    hits = next - places;
  });
  return hits;
}

void Shard::copy(Reader& reader, uint64_t offset, uint64_t count, void* out,
                 uint32_t out_width) const {
  bool are_ids = true;
  read(reader, offset, count, [&](const uint8_t* from) {
    CachePrefetcher none;
    are_ids = with_simd([&] { return copy_tokens(from, type(), count, out, out_width, none); });
  });
  if (!are_ids) {
    throw DataError(name() + ": the " + std::to_string(count) + " values from byte " +
                    std::to_string(offset) +
                    " hold one that is negative or over 32 bits, so they are not token ids. "
                    "Check column= and dtype=, or restore the file.");
  }
}

std::pair<uint64_t, uint64_t> Shard::block_of(uint64_t position) const {
  uint64_t block = 0;
  for_each_extent(position, 1, [&](uint64_t offset, uint64_t) { block = offset / block_bytes_; });
  const uint64_t edge = (block + 1) * block_bytes_;
  const size_t run = runs_ ? runs_->offsets.last_up_to(edge) : 0;
  const uint64_t before = (edge - (runs_ ? runs_->offsets[run] : offset_) - 1) / type_.width + 1;
  if (!runs_) return {block, std::min(before, num_tokens_)};
  if (runs_->offsets[run] == edge) return {block, runs_->starts[run]};
  return {block, std::min(runs_->starts[run] + before, runs_->starts[run + 1])};
}

void Shard::document_starts(Reader& reader, uint64_t first, uint64_t count, uint64_t* out) const {
  if (first > num_documents() || count > num_documents() - first) throw_bad_index(first);
  index_->starts(reader, first, count, out);
  // Without a branch the check is vectorised. No true position has its highest bit set.
  uint64_t signs = 0;
  for (uint64_t i = 0; i < count; ++i) signs |= out[i] | (out[i + 1] - out[i]);
  for (uint64_t i = 0; signs >> 63 && i < count; ++i) {
    if (out[i] > out[i + 1]) throw_bad_index(first + i);
  }
  const bool reaches_end = first + count == num_documents();
  if (reaches_end ? out[count] != num_tokens() : out[count] > num_tokens()) {
    throw_bad_index(first + count - (count > 0));
  }
}

uint64_t Shard::document_near(uint64_t position) const {
  const double share = static_cast<double>(position) / static_cast<double>(num_tokens_ + 1);
  return static_cast<uint64_t>(share * static_cast<double>(num_documents()));
}

uint64_t Shard::document_at(Reader& reader, uint64_t position) const {
  return index_->document_at(reader, position, document_near(position));
}

void Shard::advise_index(Reader& reader, uint64_t first, uint64_t count) const {
  if (index_) index_->advise(reader, first, count);
}

void Shard::throw_bad_index(uint64_t document) const {
  throw DataError((index_ ? index_->name() : name()) + ": the end of document " +
                  std::to_string(document) + " is out of order or disagrees with the " +
                  std::to_string(num_tokens()) + " tokens of " + name() +
                  ". Restore the index, or prepare the corpus again.");
}

}  // namespace torchshards
