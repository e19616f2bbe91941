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

  [[gnu::always_inline]] void add(Range documents) {
    if (documents.count == 0) return;
    const uint64_t start = start_of(documents.start), end = start_of(documents.end());
    if (end < start) corpus_.throw_bad_index(documents.start);
    const Range tokens{start, end - start};
    parent_ ? add_from_parent(documents, tokens) : selection_->append(documents, tokens);
  }

  Corpus finish(bool as_one_file) {
    selection_->finish();
    require(as_one_file || selection_->ascends(), "document ranges must ascend");
    return corpus_.with_selection(std::move(selection_), as_one_file);
  }

 private:
  [[gnu::noinline]] void add_from_parent(Range documents, Range tokens) {
    parent_->for_each_document_part(documents, [&](const Selection::Excerpt& from, Range part) {
      const uint64_t first = part.start == documents.start ? tokens.start : from.tokens.start;
      const uint64_t last = part.end() == documents.end() ? tokens.end() : from.tokens.end();
      selection_->append({from.stored_document + part.start - from.documents.start, part.count},
                         {from.stored_token + first - from.tokens.start, last - first});
    });
  }

  uint64_t start_of(uint64_t document) {
    if (document - first_read_ >= num_read_) read_starts_near(document);
    return starts_[document - first_read_];
  }

  // It reads many while the documents that are asked for lie close together.
  [[gnu::noinline]] void read_starts_near(uint64_t document) {
    if (reads_++ % 1024 == 0) {
      poll_();
      reader_.refresh();
    }
    const bool is_near = document - (first_read_ + num_read_) < kDocumentsAtOnce / 16;
    first_read_ = std::min(document, corpus_.num_documents() - 1);
    const uint64_t count =
        std::min(is_near ? kDocumentsAtOnce : 1, corpus_.num_documents() - first_read_);
    corpus_.document_starts(reader_, {first_read_, count}, starts_.data());
    num_read_ = count + 1;
  }

  const Corpus& corpus_;
  const Selection* const parent_ = corpus_.selection();
  const Poll& poll_;
  Reader reader_;
  std::shared_ptr<Selection> selection_ = std::make_shared<Selection>();
  std::vector<uint64_t> starts_ = std::vector<uint64_t>(kDocumentsAtOnce + 1);
  uint64_t first_read_ = 0, num_read_ = 0, reads_ = 0;
};

// Calls visit(range) for runs of consecutive numbers. It finds them without a branch, which for
// a random half of the documents would be mispredicted half the time.
template <class Visit>
void for_each_run(const uint64_t* numbers, size_t size, Visit&& visit) {
  constexpr size_t kNumbersAtOnce = 4096;
  uint32_t run_starts[kNumbersAtOnce + 1] = {0};
  for (size_t done = 0; done < size; done += kNumbersAtOnce) {
    const uint64_t* some = numbers + done;
    const auto count = static_cast<uint32_t>(std::min(kNumbersAtOnce, size - done));
    size_t runs = 1;
    for (uint32_t i = 1; i < count; ++i) {
      run_starts[runs] = i;
      runs += some[i] != some[i - 1] + 1;
    }
    run_starts[runs] = count;
    for (size_t i = 0; i < runs; ++i) {
      visit(Range{some[run_starts[i]], run_starts[i + 1] - run_starts[i]});
    }
  }
}

}  // namespace

Corpus select_ranges(const Corpus& corpus, const uint64_t* firsts, const uint64_t* counts,
                     size_t size, bool as_one_file, const Poll& poll) {
  Selector selector(corpus, poll);
  const uint64_t total = corpus.num_documents();
  const auto add = [&](Range documents) __attribute__((always_inline)) {
    require(documents.start <= total && documents.count <= total - documents.start,
            "there is no such document");
    selector.add(documents);
  };
  if (counts) {
    for (size_t i = 0; i < size; ++i) add({firsts[i], counts[i]});
  } else {
    for_each_run(firsts, size, add);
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
