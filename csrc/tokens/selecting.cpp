#include "tokens/selecting.h"

#include "base/errors.h"
#include "order/permute.h"

namespace torchshards {
namespace {

class Selector {
 public:
  static constexpr uint64_t kDocumentsAtOnce = 4096;

  Selector(const Corpus& corpus, const Poll& poll) : corpus_(corpus), poll_(poll) {
    require(corpus.has_index(), "needs an index");
  }

  void add(Range documents) {
    if (documents.count == 0) return;
    const uint64_t start = start_of(documents.start), end = start_of(documents.end());
    if (end < start) corpus_.throw_bad_index(documents.start);
    const Selection* parent = corpus_.selection();
    if (!parent) return selection_->append(documents, {start, end - start});
    parent->for_each_document_part(documents, [&](const Selection::Excerpt& from, Range part) {
      const uint64_t first = part.start == documents.start ? start : from.tokens.start;
      const uint64_t last = part.end() == documents.end() ? end : from.tokens.end();
      selection_->append({from.stored_document + part.start - from.documents.start, part.count},
                         {from.stored_token + first - from.tokens.start, last - first});
    });
  }

  Corpus finish(bool as_one_file) {
    selection_->finish();
    require(as_one_file || selection_->ascends(), "document ranges must ascend");
    return corpus_.with_selection(std::move(selection_), as_one_file);
  }

 private:
  uint64_t start_of(uint64_t document) {
    if (document - first_read_ >= num_read_) read_starts_near(document);
    return starts_[document - first_read_];
  }

  // It reads many while the documents that are asked for lie close together.
  void read_starts_near(uint64_t document) {
    if (++reads_ % 1024 == 0) poll_();
    const bool is_near = document - (first_read_ + num_read_) < kDocumentsAtOnce / 16;
    first_read_ = std::min(document, corpus_.num_documents() - 1);
    const uint64_t count =
        std::min(is_near ? kDocumentsAtOnce : 1, corpus_.num_documents() - first_read_);
    reader_.refresh();
    corpus_.document_starts(reader_, {first_read_, count}, starts_.data());
    num_read_ = count + 1;
  }

  const Corpus& corpus_;
  const Poll& poll_;
  Reader reader_;
  std::shared_ptr<Selection> selection_ = std::make_shared<Selection>();
  std::vector<uint64_t> starts_ = std::vector<uint64_t>(kDocumentsAtOnce + 1);
  uint64_t first_read_ = 0, num_read_ = 0, reads_ = 0;
};

}  // namespace

Corpus select_ranges(const Corpus& corpus, const uint64_t* firsts, const uint64_t* counts,
                     size_t size, bool as_one_file, const Poll& poll) {
  Selector selector(corpus, poll);
  const uint64_t total = corpus.num_documents();
  for (size_t i = 0; i < size; ++i) {
    const Range documents{firsts[i], counts ? counts[i] : 1};
    require(documents.start <= total && documents.count <= total - documents.start,
            "there is no such document");
    selector.add(documents);
  }
  return selector.finish(as_one_file || corpus.is_one_file());
}

Corpus select_mask(const Corpus& corpus, const uint8_t* is_kept, const Poll& poll) {
  Selector selector(corpus, poll);
  uint32_t edges[Selector::kDocumentsAtOnce + 2];
  for (uint64_t first = 0; first < corpus.num_documents(); first += Selector::kDocumentsAtOnce) {
    const auto count =
        static_cast<uint32_t>(std::min(Selector::kDocumentsAtOnce, corpus.num_documents() - first));
    // This has no branch on the mask, which would be mispredicted half the time.
    size_t found = 0;
    bool was_kept = false;
    for (uint32_t i = 0; i < count; ++i) {
      const bool kept = is_kept[first + i];
      edges[found] = i;
      found += kept != was_kept;
      was_kept = kept;
    }
    edges[found] = count;
    for (size_t i = 0; i < found; i += 2) selector.add({first + edges[i], edges[i + 1] - edges[i]});
  }
  return selector.finish(/*as_one_file=*/true);
}

std::array<uint64_t, 2> hash_of(const Selection& selection) {
  std::array<uint64_t, 2> hash = {0, 0};
  for (size_t i = 0; i < selection.size(); ++i) {
    const Selection::Excerpt excerpt = selection[i];
    hash[0] = derive_key(hash[0] ^ excerpt.stored_document, excerpt.documents.count);
    hash[1] = derive_key(hash[1] ^ excerpt.stored_token, excerpt.tokens.count);
  }
  return hash;
}

}  // namespace torchshards
