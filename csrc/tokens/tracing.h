// From a document to the draws whose rows hold it, and from rows to their documents.
#pragma once

#include "tokens/rows.h"

namespace torchshards {

// Which of a source's `draws`, counted from the start of its run, hold a token of a stored
// document. `indexed` is the corpus of the rows, with an index.
std::vector<uint64_t> draws_holding(const Rows& rows, const Order& order, const Corpus& indexed,
                                    uint64_t stored_document, Range draws, const Poll& poll);

// The stored numbers of the documents that have any of these tokens, perhaps with repeats.
std::vector<uint64_t> documents_in(const Corpus& indexed, const std::vector<Range>& parts);

}  // namespace torchshards
