#include "tokens/index.h"

#include "base/errors.h"

namespace torchshards {
namespace {

// An array of `size` numbers from byte `at` of a file. It need not be aligned.
template <class Entry>
struct Table {
  const File& file;
  uint64_t at, size;

  void copy(Reader& reader, uint64_t first, uint64_t count, Entry* out) const {
    reader.read(file, at + first * sizeof(Entry), count * sizeof(Entry),
                [&](const uint8_t* entries) { std::memcpy(out, entries, count * sizeof(Entry)); });
  }

  Entry get(Reader& reader, uint64_t number) const {
    Entry entry = 0;
    copy(reader, number, 1, &entry);
    return entry;
  }

  void advise(Reader& reader, uint64_t first, uint64_t count) const {
    if (first < size) {
      reader.advise(file, at + first * sizeof(Entry),
                    std::min(count, size - first) * sizeof(Entry));
    }
  }

  // The number of the first entry above `value`, or of the last entry if none is. In a file that is
  // not nearby, an exponential search from `guess` first narrows the range. That keeps the
  // search of a remote index within a piece or two.
  uint64_t first_above(Reader& reader, Entry value, uint64_t guess) const {
    uint64_t low = 0, high = size - 1;
    for (uint64_t stride = kNearby; !file.is_nearby() && high - low > 2 * kNearby; stride *= 2) {
      guess = guess >= low && guess < high ? guess : low + (high - low) / 2;
      if (get(reader, guess) > value) {
        high = guess;
        guess -= stride;
      } else {
        low = guess + 1;
        guess += stride;
      }
    }
    uint64_t base = 0;
    reader.read(file, at + low * 8, (high - low + 1) * 8, [&](const uint8_t* entries) {
      for (uint64_t left = high - low + 1; left > 1; left -= left / 2) {
        const uint64_t half = left / 2;
        // Prefetch both candidates of the next round, so that its cache miss overlaps this one's.
        prefetch(entries + (base + half / 2) * 8);
        prefetch(entries + (base + half + half / 2) * 8);
        Entry entry;
        std::memcpy(&entry, entries + (base + half - 1) * 8, 8);
        base += entry <= value ? half : 0;
      }
    });
    return low + base;
  }

  static constexpr uint64_t kNearby = 128;
};

class EndsIndex final : public Index {
 public:
  EndsIndex(std::shared_ptr<const File> file, Range entries)
      : Index(file->name(), entries.count),
        file_(std::move(file)),
        ends_{*file_, 8 * entries.start, size()} {}

  void starts(Reader& reader, uint64_t first, uint64_t count, uint64_t* out) const override {
    const uint64_t implied = first == 0;  // there is no entry for the first start
    out[0] = 0;
    ends_.copy(reader, first + implied - 1, count + 1 - implied, out + implied);
  }

  uint64_t document_at(Reader& reader, uint64_t position, uint64_t guess) const override {
    return ends_.first_above(reader, position, guess);
  }

  void advise(Reader& reader, uint64_t first, uint64_t count) const override {
    ends_.advise(reader, first, count);
  }

 private:
  std::shared_ptr<const File> file_;
  Table<uint64_t> ends_;
};

class ListedIndex final : public Index {
 public:
  ListedIndex(std::string name, std::vector<uint64_t> starts)
      : Index(std::move(name), starts.size() - 1), starts_(std::move(starts)) {}

  void starts(Reader&, uint64_t first, uint64_t count, uint64_t* out) const override {
    for (uint64_t i = 0; i <= count; ++i) out[i] = starts_[first + i];
  }

  uint64_t document_at(Reader&, uint64_t position, uint64_t) const override {
    return std::min<uint64_t>(starts_.last_up_to(position), size() - 1);
  }

 private:
  SortedNumbers starts_;
};

class SequenceIndex final : public Index {
 public:
  SequenceIndex(std::shared_ptr<const File> file, SequenceTables tables)
      : Index(file->name(), tables.documents),
        file_(std::move(file)),
        width_bits_(__builtin_ctz(tables.token_width)),
        lengths_{*file_, tables.lengths_at, tables.sequences},
        starts_{*file_, tables.starts_at, tables.sequences},
        table_{*file_, tables.table_at, tables.table_at ? tables.documents + 1 : 0} {}

  void starts(Reader& reader, uint64_t first, uint64_t count, uint64_t* out) const override {
    if (table_.size) table_.copy(reader, first, count + 1, out);
    for (uint64_t i = 0; i <= count; ++i) out[i] = table_.size ? out[i] : first + i;
    if (first == 0 && out[0] != 0) throw_damaged(0);

    // Some writers are known to store wrong starts. So each start is checked against the start and
    // the length of the sequence before it.
    uint64_t low = 1, high = 0, bytes[kSequencesAtOnce + 1];
    uint32_t lengths[kSequencesAtOnce];
    for (uint64_t i = 0; i <= count; ++i) {
      const uint64_t sequence = out[i];
      if (sequence > starts_.size) throw_damaged(sequence);
      if (sequence == 0) continue;
      if (sequence - 1 < low || sequence - 1 >= high) {
        low = sequence - 1;
        high = std::min({low + kSequencesAtOnce, starts_.size, std::max(sequence, out[count])});
        lengths_.copy(reader, low, high - low, lengths);
        starts_.copy(reader, low, high - low + (high < starts_.size), bytes);
      }
      const uint64_t before = sequence - 1 - low;
      const uint64_t start = bytes[before] + (uint64_t{lengths[before]} << width_bits_);
      if (start < bytes[before] || start >> width_bits_ << width_bits_ != start ||
          (sequence < starts_.size && start != bytes[before + 1])) {
        throw_damaged(sequence - 1);
      }
      out[i] = start >> width_bits_;
    }
  }

  uint64_t document_at(Reader& reader, uint64_t position, uint64_t guess) const override {
    if (starts_.size == 0) return 0;
    const uint64_t byte = position << width_bits_;
    uint64_t sequence = starts_.first_above(reader, byte, sequence_near(guess));
    sequence -= sequence > 0 && starts_.get(reader, sequence) > byte;
    if (!table_.size) return sequence;
    if (sequence < size()) {  // most files have one sequence in each document
      uint64_t bounds[2];
      table_.copy(reader, sequence, 2, bounds);
      if (bounds[0] <= sequence && sequence < bounds[1]) return sequence;
    }
    return std::max<uint64_t>(table_.first_above(reader, sequence, guess), 1) - 1;
  }

  void advise(Reader& reader, uint64_t first, uint64_t count) const override {
    const uint64_t sequence = sequence_near(first), sequences = sequence_near(count) + 1;
    table_.advise(reader, first, count);
    lengths_.advise(reader, sequence, sequences);
    starts_.advise(reader, sequence, sequences);
  }

 private:
  static constexpr uint64_t kSequencesAtOnce = 256;

  uint64_t sequence_near(uint64_t document) const {
    return static_cast<uint64_t>(static_cast<unsigned __int128>(document) * starts_.size /
                                 std::max<uint64_t>(1, size()));
  }

  [[noreturn]] void throw_damaged(uint64_t sequence) const {
    throw DataError(name() + ": the lengths, starts and document table disagree at sequence " +
                    std::to_string(sequence) + ". Restore the index, or tokenise the data again.");
  }

  std::shared_ptr<const File> file_;
  int width_bits_;
  Table<uint32_t> lengths_;
  Table<uint64_t> starts_, table_;
};

}  // namespace

std::shared_ptr<Index> make_ends_index(std::shared_ptr<const File> ends,
                                       std::optional<Range> entries) {
  require(ends != nullptr, "an index needs a file");
  const Range all{0, ends->size() / 8}, used = entries.value_or(all);
  require(used.start <= all.count && used.count <= all.count - used.start,
          "the index must lie within its file");
  return std::make_shared<EndsIndex>(std::move(ends), used);
}

std::shared_ptr<Index> make_listed_index(std::string name, std::vector<uint64_t> ends) {
  if (!std::is_sorted(ends.begin(), ends.end())) {
    throw DataError(name + ": its documents' ends are out of order. Restore the file.");
  }
  ends.insert(ends.begin(), 0);
  ends.shrink_to_fit();
  return std::make_shared<ListedIndex>(std::move(name), std::move(ends));
}

std::shared_ptr<Index> make_sequence_index(std::shared_ptr<const File> file,
                                           SequenceTables tables) {
  require(file != nullptr, "an index needs a file");
  const uint64_t size = file->size();
  require(tables.token_width && tables.token_width <= 8 && 8 % tables.token_width == 0,
          "tokens are 1, 2, 4 or 8 bytes wide");
  require(std::max({tables.sequences, tables.documents}) <= size / 8 &&
              std::max({tables.lengths_at, tables.starts_at, tables.table_at}) <= size &&
              (tables.table_at || tables.sequences == tables.documents),
          "the tables must lie within the index");
  return std::make_shared<SequenceIndex>(std::move(file), tables);
}

}  // namespace torchshards
