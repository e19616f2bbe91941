#include "tokens/tracing.h"

namespace torchshards {

std::vector<uint64_t> draws_holding(const Rows& rows, const Order& order, const Corpus& indexed,
                                    uint64_t stored_document, Range draws, const Poll& poll) {
  require(order.size == rows.size() && indexed.num_tokens() == rows.corpus().num_tokens(),
          "the order and the corpus must be those of the rows");
  Reader reader;
  std::vector<DocumentPlace> places;
  for (const uint64_t number : indexed.numbers_of(stored_document)) {
    const Range tokens = indexed.document(reader, number);
    if (tokens.count) places.push_back({number, tokens});
  }
  std::vector<uint64_t> found, holding;
  if (places.empty() || draws.count == 0 || order.size == 0) return found;

  const auto [first_epoch, first_offset] = order.place_after(draws.start);
  const uint64_t last_epoch = order.place_after(draws.end() - 1).first;
  for (uint64_t epoch = first_epoch; epoch <= last_epoch; ++epoch) {
    if ((epoch - first_epoch) % 256 == 255) poll();
    if (epoch == first_epoch || order.tracked) {  // Other rows are the same in every epoch.
      holding.clear();
      for (const DocumentPlace& place : places) {
        rows.find_rows_holding(reader, place, order.key(epoch), order.tracks(epoch), holding);
      }
    }
    for (const uint64_t row : holding) {
      // An offset before the first one wraps round, and so falls outside too.
      const uint64_t within =
          (epoch - first_epoch) * order.size + order.position_of(epoch, row) - first_offset;
      if (within < draws.count) found.push_back(draws.start + within);
    }
  }
  std::sort(found.begin(), found.end());
  return found;
}

std::vector<uint64_t> documents_in(const Corpus& indexed, const std::vector<Range>& parts) {
  Reader reader;
  std::vector<uint64_t> numbers;
  for (const Range part : parts) {
    for (uint64_t at = part.start; at < part.end();) {
      const uint64_t number = indexed.document_at(reader, at);
      const uint64_t end = indexed.document(reader, number).end();
      if (end <= at) indexed.throw_bad_index(number);
      indexed.stored_numbers({number, 1}, &numbers.emplace_back());
      at = end;
    }
  }
  return numbers;
}

}  // namespace torchshards
