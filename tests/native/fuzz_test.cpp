// What damaged files and careless callers could give the core, for ASan and UBSan. Each round must
// end in exceptions or valid rows. Arguments: a scratch folder (unused), how many rounds, and the
// first. A round's number is its seed, so a failure can be run again alone.
#include <unistd.h>

#include <csignal>
#include <map>
#include <random>
#include <set>

#include "io/mapped_file.h"
#include "steps.h"
#include "token_specs.h"
#include "tokens/previewing.h"
#include "tokens/search.h"
#include "tokens/selecting.h"
#include "tokens/tracing.h"

using namespace torchshards;

// So that a sanitizer's report, too, is followed by the round's number.
extern "C" const char* __asan_default_options() { return "abort_on_error=1"; }
extern "C" const char* __ubsan_default_options() { return "abort_on_error=1:print_stacktrace=1"; }

namespace {

using Numbers = std::vector<uint64_t>;

constexpr uint64_t kDefaultRounds = 2000, kMostElements = 1 << 14, kSecondsForARound = 60;
const Poll kNoPoll = [] {};

std::mt19937_64 generator;
uint64_t round_number, wild_one_in;
struct {
  uint64_t refusals, rows, orders;
} seen;

uint64_t below(uint64_t limit) { return limit ? generator() % limit : 0; }
bool one_in(uint64_t count) { return below(count) == 0; }

// Mostly `sane`, or else few rounds would get past the first check.
uint64_t wild(uint64_t sane) {
  if (!one_in(wild_one_in)) return sane;
  constexpr uint64_t kEdges[] = {0, 1ull << 24, 1ull << 31, 1ull << 32, 1ull << 63, UINT64_MAX};
  if (one_in(3)) return sane + below(9) - 4;
  if (one_in(4)) return generator() >> below(64);
  return kEdges[below(std::size(kEdges))] + (one_in(2) ? 0 : below(3) - 1);
}

uint32_t wild32(uint64_t sane) { return static_cast<uint32_t>(wild(sane)); }

template <class Work>
void attempt(Work&& work) {
  seen.refusals += throws<std::exception>(work);
}

// Exactly as large as asked for, which a vector need not be.
template <class Element>
std::unique_ptr<Element[]> exactly(size_t count) {
  return std::make_unique<Element[]>(count);
}

struct Contents : std::vector<uint8_t> {
  void put(uint64_t value, uint32_t width) {
    for (uint32_t i = 0; i < width; ++i) push_back(static_cast<uint8_t>(value >> 8 * i));
  }

  uint64_t get(uint64_t offset, uint32_t width) const {
    CHECK(offset <= size() && width <= size() - offset);
    uint64_t value = 0;
    std::memcpy(&value, data() + offset, width);
    return value;
  }

  // It may first be cut, lengthened or have a bit flipped.
  std::shared_ptr<File> as_file() {
    resize(std::min<uint64_t>(wild(size()), size() + 9));
    if (!empty() && one_in(wild_one_in)) at(below(size())) ^= 1 << below(8);
    const std::shared_ptr<uint8_t[]> memory = exactly<uint8_t>(size());
    std::copy(begin(), end(), memory.get());
    return make_memory_file("fuzz", memory.get(), size(), memory);
  }
};

// Ascending numbers that end with `total`, and may repeat.
Numbers random_ends(uint64_t total) {
  Numbers ends(below(one_in(10) ? 600 : 12));
  for (uint64_t& end : ends) end = below(total + 1);
  ends.push_back(total);
  std::sort(ends.begin(), ends.end());
  return ends;
}

// Once for the whole list, so that long ones are not always damaged.
Numbers damaged(Numbers numbers) {
  if (numbers.empty()) return numbers;
  for (const size_t at : {size_t{0}, below(numbers.size()), numbers.size() - 1}) {
    numbers[at] = wild(numbers[at]);
  }
  numbers.resize(std::min<uint64_t>(wild(numbers.size()), numbers.size() + 1));
  return numbers;
}

std::shared_ptr<Index> random_sequence_index(const Numbers& ends, uint32_t width) {
  Numbers lengths, starts, table = one_in(3) ? Numbers{} : random_ends(ends.size());
  for (size_t i = 0; i < ends.size(); ++i) {
    const uint64_t start = i ? ends[i - 1] : 0;
    lengths.push_back(ends[i] - start);
    starts.push_back(start * width);
  }
  const uint64_t documents = table.empty() ? ends.size() : table.size();
  if (!table.empty()) table.insert(table.begin(), 0);
  Contents bytes;
  bytes.resize(below(35));
  const auto put = [&](const Numbers& numbers, uint32_t size) {
    const uint64_t at = numbers.empty() ? 0 : bytes.size();
    for (const uint64_t number : damaged(numbers)) bytes.put(number, size);
    return wild(at);
  };
  const SequenceTables tables{wild(ends.size()), wild(documents), put(lengths, 4),
                              put(starts, 8),    put(table, 8),   wild32(width)};
  return make_sequence_index(bytes.as_file(), tables);
}

std::shared_ptr<Index> random_index(uint64_t tokens, uint32_t width) {
  const Numbers ends = random_ends(tokens);
  if (one_in(4)) return nullptr;
  if (one_in(2)) return random_sequence_index(ends, width);
  if (one_in(2)) return make_listed_index("listed", damaged(ends));
  Contents bytes;
  for (const uint64_t end : damaged(ends)) bytes.put(end, 8);
  return make_ends_index(bytes.as_file());
}

// A corpus, and its tokens as they were worked out from the bytes here.
struct Known {
  std::shared_ptr<const Corpus> corpus;
  Numbers tokens;
};

Shard random_shard(Numbers& tokens) {
  const uint32_t width = 1 << below(4);
  const bool is_even = one_in(3);
  Contents bytes;
  Numbers offsets, counts;
  uint64_t total = 0;
  for (uint64_t runs = one_in(2) ? 1 : below(12); runs > 0; --runs) {
    bytes.resize(bytes.size() + (is_even ? 3 : below(5)), 0xEE);
    offsets.push_back(bytes.size());
    counts.push_back(is_even ? 7 : below(one_in(20) ? 1500 : 40));
    for (uint64_t i = 0; i < counts.back(); ++i) {
      bytes.put(one_in(50) ? wild(1) : below(one_in(2) ? 8 : 128), width);
    }
    total += counts.back();
  }
  offsets = damaged(offsets), counts = damaged(counts);
  const TokenType type{wild32(width), one_in(2)};
  const auto file = bytes.as_file();
  const auto index = random_index(total, width);
  Shard shard(file, type, offsets, counts, index, wild(1 + below(200)));
  if (one_in(3)) {  // The tokens serve as their own mask.
    Numbers bits;
    for (const uint64_t offset : offsets) bits.push_back(wild(8 * offset));
    const bool is_packed = one_in(2);
    shard.add_loss_mask(std::make_shared<LossMask>(file, wild32(is_packed ? 1 : 8 * width),
                                                   !is_packed && one_in(2), bits, damaged(counts)));
  }
  for (size_t run = 0; run < counts.size(); ++run) {
    for (uint64_t i = 0; i < counts[run]; ++i) {
      tokens.push_back(bytes.get(offsets[run] + i * type.width, type.width));
    }
  }
  return shard;
}

Known random_selection(const Known& whole) {
  const Corpus& corpus = *whole.corpus;
  const Numbers bounds = damaged(random_ends(corpus.num_documents()));
  Numbers firsts, counts;
  for (size_t i = 1; i < bounds.size(); i += 2) {
    firsts.push_back(one_in(6) ? below(corpus.num_documents()) : bounds[i - 1]);
    counts.push_back(bounds[i] - bounds[i - 1]);
  }
  std::vector<uint8_t> is_kept(std::min<uint64_t>(corpus.num_documents(), 9999));
  for (uint8_t& flag : is_kept) flag = one_in(2);
  const bool by_mask = is_kept.size() == corpus.num_documents() && one_in(3);
  Known subset{
      std::make_shared<Corpus>(by_mask ? select_mask(corpus, is_kept.data(), kNoPoll)
                                       : select_ranges(corpus, firsts.data(),
                                                       one_in(3) ? nullptr : counts.data(),
                                                       firsts.size(), !one_in(3), kNoPoll)),
      {}};
  // Which tokens a damaged index keeps is its own affair, but they must be the files'.
  std::map<std::pair<size_t, uint64_t>, uint64_t> by_place;
  for (uint64_t i = 0; i < whole.tokens.size(); ++i) by_place[corpus.place_of(i)] = whole.tokens[i];
  for (uint64_t i = 0; i < subset.corpus->num_tokens(); ++i) {
    const auto found = by_place.find(subset.corpus->place_of(i));
    CHECK(found != by_place.end());
    subset.tokens.push_back(found->second);
  }
  return subset;
}

void read_corpus(const Known& known) {
  const Corpus& corpus = *known.corpus;
  const uint64_t tokens = corpus.num_tokens(), documents = corpus.num_documents();
  CHECK(tokens == known.tokens.size());
  Reader reader;
  attempt([&] {
    const Range range{wild(below(tokens)), wild(below(20))};
    const auto out = exactly<uint32_t>(std::min(range.count, tokens));
    corpus.advise(reader, range);
    corpus.copy(reader, range, out.get(), 4);
    for (uint64_t i = 0; i < range.count; ++i) CHECK(out[i] == known.tokens[range.start + i]);
  });
  attempt([&] {
    const Range range{wild(below(documents)), wild(below(5))};
    const auto out = exactly<uint64_t>(std::min(range.count, documents) + 1);
    corpus.advise_index(reader, range);
    corpus.document_starts(reader, range, out.get());
    CHECK(std::is_sorted(&out[0], &out[range.count] + 1) && out[range.count] <= tokens);
  });
  attempt([&] {
    const uint64_t document = corpus.document_at(reader, wild(below(tokens)));
    CHECK(document < documents);
  });
  attempt([&] {
    const auto search = one_in(2)
                            ? search_for_ids(std::vector<uint32_t>(1 + below(2), below(8)), wild(0))
                            : search_for_bytes("aba", {"a", "b", "", "ab", "ba", "c"});
    for (const uint64_t found : search->run(corpus, {wild(0), wild(documents)}))
      CHECK(found < documents);
  });
  attempt([&] { documents_in(corpus, {{wild(below(tokens)), below(20)}}); });
  attempt([&] {
    const Numbers starts = corpus.block_starts();
    CHECK(std::is_sorted(starts.begin(), starts.end()) && starts.back() == tokens);
  });
}

Known random_corpus() {
  Known known;
  std::vector<Shard> shards;
  for (uint64_t count = one_in(30) ? 0 : 1 + below(3); count > 0; --count) {
    shards.push_back(random_shard(known.tokens));
  }
  std::optional<Separator> separator;
  if (!one_in(4)) separator = Separator{wild32(below(8)), one_in(2)};
  known.corpus = std::make_shared<Corpus>(shards, separator);
  read_corpus(known);
  attempt([&] {
    if (one_in(4)) {
      std::vector<std::shared_ptr<Index>> indexes;
      for (const Shard& shard : shards) {
        indexes.push_back(random_index(shard.num_tokens(), shard.type().width));
      }
      known.corpus = std::make_shared<Corpus>(known.corpus->with_indexes(indexes));
    } else if (one_in(4)) {
      known.corpus = std::make_shared<Corpus>(known.corpus->indexed(kNoPoll));
    }
  });
  while (one_in(4)) attempt([&] { known = random_selection(known); });
  read_corpus(known);
  return known;
}

std::shared_ptr<Rows> random_rows(const Known& known, uint32_t length) {
  RowShape shape{wild32(length), static_cast<int64_t>(wild(0))};
  if (one_in(2)) shape.trim_to_multiple = wild32(below(9));
  if (one_in(2)) shape.prompt = {wild32(below(9)), wild32(below(20)), wild32(below(3)), one_in(2)};
  const bool flag = one_in(2);
  if (one_in(4)) return make_shuffled_windows(known.corpus, shape, wild32(1 << below(9)));
  if (one_in(known.corpus->has_index() ? 3 : 1) && !one_in(wild_one_in)) {
    return make_windows(known.corpus, shape, flag);
  }
  if (one_in(2)) {
    const uint32_t multiple = wild32(length % 4 == 0 ? 4 : length % 3 == 0 ? 3 : 1);
    return plan_rows(known.corpus, shape, RowRule::Overflow::kPack, 0, multiple,
                     wild32(1 + below(9)));
  }
  return plan_rows(known.corpus, shape, padded_overflow(flag), wild(below(3)));
}

Order block_order(const Blocks& blocks) {
  const auto order = std::make_shared<BlockOrder>(std::make_shared<Blocks>(blocks), wild(4));
  return {order->size(), Shuffle::kBlock, wild(0), wild(0), order};
}

// Some consecutive positions, which must all give different rows.
Numbers sample(const Order& order) {
  const uint64_t first = std::min(wild(one_in(2) ? 0 : below(order.size)), order.size);
  Numbers rows(std::min<uint64_t>(order.size - first, 100));
  const uint64_t epoch = wild(below(3));
  if (!rows.empty()) order.fill(epoch, first, rows.size(), rows.data());
  CHECK(std::set(rows.begin(), rows.end()).size() == rows.size());
  if (!rows.empty()) CHECK(order.position_of(epoch, rows[0]) == first);
  ++seen.orders;
  return rows;
}

// Any kind of rows may be given it, though only shuffled documents look at its tracks.
Order tracked_order(const Rows& rows) {
  const uint64_t tokens = wild(rows.corpus().num_tokens());
  const uint32_t bits = wild32(below(11)), length = wild32(rows.shape().length);
  std::vector<ServedRows> earlier(below(4));
  for (ServedRows& served : earlier) {
    const uint64_t its_length = 1 + below(30);
    served = {wild32(its_length), wild(below(tokens / its_length / 3))};
  }
  const auto epochs = std::make_shared<TrackedEpochs>(
      TrackedEpochs{wild(0), wild(0), Tracks(tokens, bits, length, earlier),
                    Tracks(tokens, bits, length), one_in(2)});
  return {wild(rows.size()), Shuffle::kNone, wild(0), wild(0), nullptr, epochs};
}

void trace(const Rows& rows, const Order& order) {
  const Corpus indexed = rows.corpus().indexed(kNoPoll);
  const uint64_t first = order.tracked ? order.tracked->drawn : below(99);
  draws_holding(rows, order, indexed, wild(below(9)), {first, below(200)}, kNoPoll);
}

Order random_order(const Rows& rows) {
  if (one_in(4)) {
    const Order order = tracked_order(rows);
    attempt([&] { trace(rows, order); });
    return order;
  }
  const Order order =
      one_in(3) ? block_order(rows.blocks(kNoPoll))
                : Order{wild(rows.size()), static_cast<Shuffle>(below(3)), wild(0), wild(0)};
  CHECK(!order.blocks || order.size == rows.size());
  for (const uint64_t row : sample(order)) CHECK(row < order.size);
  attempt([&] { trace(rows, order); });
  return order;
}

// Blocks of any size, as no corpus that fits in memory gives.
void shuffle_random_blocks() {
  Blocks blocks;
  uint64_t total = 0;
  for (uint64_t count = below(9); count > 0; --count) {
    const uint64_t rows = wild(below(30)), more = wild(below(3));
    if (uint128{total} + rows + more > UINT64_MAX) break;  // blocks never share a row
    blocks.push_back({total, rows, total + rows, more});
    total += rows + more;
  }
  for (const uint64_t row : sample(block_order(blocks))) CHECK(row < total);
}

MixtureInterval random_interval(uint64_t start, uint64_t stop, size_t num_sources) {
  Numbers weights(1 + below(4)), drawn(weights.size());
  std::vector<uint32_t> sources(weights.size());
  for (size_t i = 0; i < weights.size(); ++i) {
    weights[i] = wild(1 + below(9)), drawn[i] = wild(below(99));
    sources[i] = wild32(below(num_sources));
  }
  const Interleave interleave(weights);
  const uint64_t most = wild(below(999)), fits = interleave.longest_within(drawn, most);
  const Numbers counts = interleave.counts(fits);
  CHECK(fits <= most && std::accumulate(counts.begin(), counts.end(), uint128{0}) == fits);
  CHECK(std::equal(counts.begin(), counts.end(), drawn.begin(), std::less_equal<>()));
  return {wild(start), wild(stop), interleave, sources, damaged(drawn), one_in(50) ? "gone" : ""};
}

Schedule random_schedule(const Sources& sources, uint64_t batch_size) {
  std::vector<Order> orders;
  for (const auto& rows : sources.rows) orders.push_back(random_order(*rows));
  Schedule::Sequence sequence = orders[0];
  if (orders.size() > 1) {
    const uint64_t change = 1 + below(50);
    sequence = std::make_shared<Mixture>(
        orders, std::vector{random_interval(0, change, orders.size()),
                            random_interval(change, INT64_MAX, orders.size())});
  }
  const uint64_t world_size = wild(1 + below(3)), offset = below(orders[0].size);
  const uint64_t micro_batches = 1 + below(3);
  const Steps steps{wild(orders[0].size),
                    wild(batch_size * micro_batches * world_size),
                    static_cast<Remainder>(below(3)),
                    {wild(0), wild(offset), wild(offset)}};
  attempt([&] { CHECK(steps.after(wild(below(9))).offset <= steps.epoch_rows()); });
  return {sequence,
          steps,
          wild(below(world_size)),
          world_size,
          Assign::kPosition,
          {micro_batches, wild(below(micro_batches))}};
}

// Sources, and reads of them that are checked against the tokens known.
struct Run {
  std::vector<Known> corpora;
  TokenSpec spec;

  // The row's tokens, and its padding up to `width`. It gives the number of tokens.
  size_t check_row(const Draws& draws, size_t number, const int64_t* ids, size_t width) const {
    const Rows& rows = *spec.sources->rows[draws.sources[number]];
    const Numbers& tokens = corpora[draws.sources[number]].tokens;
    std::vector<RowPart> parts;
    RowFinder finder;
    rows.locate(finder, draws[number], parts);
    size_t length = 0, padding = 0;
    for (const RowPart& part : parts) {
      padding += part.padding;
      for (uint64_t at = part.tokens.start; at < part.tokens.end(); ++at, ++length) {
        CHECK(length < width && (!ids || static_cast<uint64_t>(ids[length]) == tokens[at]));
      }
      for (const size_t end = length + part.padding; length < end; ++length) {
        CHECK(length < width && (!ids || ids[length] == rows.shape().pad_id));
      }
    }
    for (size_t i = length; ids && i < width; ++i) CHECK(ids[i] == rows.shape().pad_id);
    ++seen.rows;
    return length - padding;
  }

  void fetch(const Draws& draws) const {
    const size_t length = spec.sources->length;
    const auto out = exactly<int64_t>(draws.rows.size() * length);
    Fetcher(spec.sources).fetch(draws, out.get());
    for (size_t i = 0; i < draws.rows.size(); ++i) check_row(draws, i, &out[i * length], length);
  }

  void expand(Stager& stager, const Draws& draws) const {
    std::unique_ptr<uint8_t[]> memory[kFieldCount];
    Outputs out = {};
    for (Field field = 0; field < kFieldCount; ++field) {
      if (!spec.fields[field]) continue;
      memory[field] = exactly<uint8_t>(
          field_bytes(field, spec.batch_size, spec.sources->length, spec.max_spans()));
      out.fields[field] = memory[field].get();
    }
    const auto scratch = exactly<uint8_t>(spec.max_token_bytes());
    const Batch batch = stager.stage(draws, scratch.get(), &out);
    const int64_t *ids = out.get(kInputIds), *targets = out.get(kTargets);
    for (size_t row = 0, first = 0; row < draws.rows.size(); ++row, first += batch.width) {
      const size_t length = check_row(draws, row, ids ? ids + first : nullptr, batch.width);
      CHECK(!out.get(kLengths) || out.get(kLengths)[row] == static_cast<int64_t>(length));
      for (size_t i = first + 1; ids && targets && i < first + length; ++i) {
        CHECK(targets[i - 1] == ids[i] || targets[i - 1] == kIgnoreIndex);
      }
    }
    if (const int32_t* bounds = out.get<int32_t>(kCuSeqlens)) {
      CHECK(bounds[0] == 0 && bounds[batch.num_segments] == batch.num_rows * batch.width);
      CHECK(std::is_sorted(bounds, bounds + batch.num_segments + 1));
    }
  }

  // A device follows the spans with no check of its own.
  void stage_for_a_device(Stager& stager, const Draws& draws) const {
    const auto slot = exactly<uint8_t>(spec.usual_narrow_bytes());
    const Batch batch = stager.stage(draws, slot.get());
    const TableOffsets offsets = stager.table_offsets();
    CHECK(offsets.rows <= spec.usual_narrow_bytes());
    stager.append_tables(exactly<uint8_t>(offsets.end).get());
    const int64_t tokens = spec.resident
                               ? spec.sources->token_starts.back() + corpora.back().tokens.size()
                               : offsets.rows / batch.token_bytes;
    const int32_t count = batch.rows[batch.num_rows].first_span;
    CHECK(batch.spans[0].start == 0 && batch.spans[count].start == batch.num_rows * batch.width);
    for (const Span* span = batch.spans; span < batch.spans + count; ++span) {
      const int32_t length = span[1].start - span->start;
      CHECK(length > 0);
      if (span->source == kNoToken) continue;
      CHECK(span->source >= 0 && span->source + length <= tokens);
      CHECK(span->next >= kNoToken && span->next < tokens && span->unscored <= length);
    }
  }

  // Through a collator, into staging memory that may be too small.
  void collate(const Draws& draws, bool narrow) const {
    const Request request = request_of(spec, narrow);
    ExactMemory memory(below(2 * request.usual_step_bytes));
    Step step = make_step(request, memory.staging());
    request.make_collator()->collate(draws, step);
    stage(step, memory);
    if (narrow || !spec.fields[kInputIds]) return;
    const NamedStep batch{request, step};
    const size_t width = batch.value("input_ids").shape.at(1);
    for (size_t row = 0; row < draws.rows.size(); ++row) {
      check_row(draws, row, batch.items("input_ids") + row * width, width);
    }
  }

  // One stager for all, since it must also work after it has thrown.
  void read(Stager& stager, const Draws& draws) const {
    attempt([&] { advise_rows(spec, stager.finder(), draws); });
    attempt([&] { attention_costs(*spec.sources, stager.finder(), draws); });
    attempt([&] { stage_for_a_device(stager, draws); });
    if (!spec.resident) attempt([&] { expand(stager, draws); });
    attempt([&] { fetch(draws); });
    attempt([&] { collate(draws, spec.resident || one_in(2)); });
  }
};

Run random_run() {
  Run run;
  std::vector<std::shared_ptr<const Rows>> rows;
  const uint32_t length = wild32(1 + below(one_in(10) ? 3000 : 24));
  for (uint64_t count = one_in(2) ? 1 : 2 + below(2); count > 0; --count) {
    run.corpora.push_back(random_corpus());
    rows.push_back(random_rows(run.corpora.back(), length));
  }
  TokenSpec& spec = run.spec;
  spec = {std::make_shared<Sources>(rows), wild32(1 + below(one_in(10) ? 200 : 6))};
  const uint64_t field_one_in = 1 + below(8);
  for (bool& field : spec.fields) field = one_in(field_one_in);
  spec.fields[kInputIds] = !one_in(5);
  spec.fields[kMaxSeqlen] = one_in(6), spec.mask_boundaries = one_in(4);
  spec.trim = !one_in(4), spec.resident = one_in(8);
  spec.validate();
  return run;
}

Draws random_draws(const TokenSpec& spec) {
  Draws draws;
  draws.resize(one_in(3) ? below(spec.batch_size + 2) : spec.batch_size);
  Numbers sources(draws.rows.size());
  for (size_t i = 0; i < sources.size(); ++i) {
    sources[i] = below(spec.sources->rows.size());
    draws.rows[i] = below(spec.sources->rows[sources[i]]->size());
    draws.keys[i] = generator();
  }
  if (!sources.empty()) sources[0] = wild(sources[0]), draws.rows.back() = wild(draws.rows.back());
  draws.sources.assign(sources.begin(), sources.end());
  return draws;
}

void read_random_run() {
  const Run run = random_run();
  if (run.spec.elements() > kMostElements) return;  // ASan aborts where new would throw
  Stager stager(run.spec, static_cast<int>(below(4)));
  for (int turn = 0; turn < 3; ++turn) run.read(stager, random_draws(run.spec));
  const Schedule schedule = random_schedule(*run.spec.sources, run.spec.batch_size);
  if (schedule.batch_size() > run.spec.batch_size + 9) return;
  for (int turn = 0; turn < 3; ++turn) {
    Draws draws;
    schedule.draw(wild(below(30)), draws);
    CHECK(draws.rows.size() <= schedule.batch_size());
    run.read(stager, draws);
  }
}

void name_the_round(int signal_number) {
  std::fprintf(stderr, "%s in round %llu\n", signal_number == SIGALRM ? "hung" : "failed",
               static_cast<unsigned long long>(round_number));
  _exit(1);
}

}  // namespace

int main(int count, char** arguments) {
  const uint64_t rounds = count > 2 ? std::stoull(arguments[2]) : kDefaultRounds;
  const uint64_t first = count > 3 ? std::stoull(arguments[3]) : 0;
  for (const int signal_number : {SIGABRT, SIGALRM}) std::signal(signal_number, name_the_round);
  const std::vector<std::string> levels = simd_levels();
  for (round_number = first; round_number < first + rounds; ++round_number) {
    alarm(kSecondsForARound);
    generator.seed(round_number);
    set_simd_level(levels[below(levels.size())]);
    wild_one_in = 16 << below(5);
    attempt(read_random_run);
    wild_one_in = 4;
    attempt(shuffle_random_blocks);
    attempt([] { random_interval(0, 1, 1); });
  }
  // Refusing everything must not pass.
  if (rounds >= 100) CHECK(seen.rows > rounds && seen.refusals > rounds && seen.orders > 0);
  std::puts("all passed");
}
