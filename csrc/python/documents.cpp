// Bindings of what goes by document: selecting, searching, and tracing through an order.
#include "base/errors.h"
#include "python/binding.h"
#include "tokens/loss_flags.h"
#include "tokens/search.h"
#include "tokens/selecting.h"
#include "tokens/tracing.h"

namespace torchshards {
namespace {

using Flags = py::array_t<bool, py::array::c_style>;

template <class Make>
Numbers numbers_without_gil(Make&& make) {
  const std::vector<uint64_t> numbers = make_without_gil(make);
  return Numbers(static_cast<py::ssize_t>(numbers.size()), numbers.data());
}

void bind_selecting(py::module_& module) {
  module.def("select_ranges", [](const Corpus& corpus, const Numbers& firsts,
                                 const std::optional<Numbers>& counts, bool as_one_file) {
    require(!counts || firsts.size() == counts->size(), "each range needs a start and a count");
    const uint64_t *starts = firsts.data(), *sizes = counts ? counts->data() : nullptr;
    const size_t size = firsts.size();
    return make_without_gil([&] {
      return std::make_shared<Corpus>(
          select_ranges(corpus, starts, sizes, size, as_one_file, poll_signals));
    });
  });
  module.def("select_mask", [](const Corpus& corpus, const Flags& is_kept) {
    require(uint64_t(is_kept.size()) == corpus.num_documents(), "each document needs a flag");
    const auto* flags = reinterpret_cast<const uint8_t*>(is_kept.data());
    return make_without_gil(
        [&] { return std::make_shared<Corpus>(select_mask(corpus, flags, poll_signals)); });
  });
  module.def("selection_hash", [](const Corpus& corpus) {
    require(corpus.selection(), "it is no selection");
    return make_without_gil([&] { return hash_of(*corpus.selection()); });
  });
  module.def("stored_numbers", [](const Corpus& corpus, uint64_t first, uint64_t count) {
    require(count <= corpus.num_documents(), "more documents than the corpus holds");
    Numbers numbers(static_cast<py::ssize_t>(count));
    uint64_t* out = numbers.mutable_data();
    without_gil([&] { corpus.stored_numbers({first, count}, out); });
    return numbers;
  });
}

}  // namespace

void bind_documents(py::module_& module) {
  bind_selecting(module);
  py::class_<Search, std::shared_ptr<Search>>(module, "Search")
      .def_static("for_ids", search_for_ids)
      .def_static("for_bytes", search_for_bytes)
      .def("run", [](const Search& search, const Corpus& corpus, uint64_t first, uint64_t count) {
        return numbers_without_gil([&] { return search.run(corpus, {first, count}); });
      });
  module.def("count_untrained", [](const Corpus& indexed, uint64_t first, uint64_t count) {
    return make_without_gil([&] { return count_untrained(indexed, {first, count}); });
  });
  module.def("draws_holding", [](const Rows& rows, const Order& order, const Corpus& indexed,
                                 uint64_t document, uint64_t first, uint64_t count) {
    return numbers_without_gil([&] {
      return draws_holding(rows, order, indexed, document, {first, count}, poll_signals);
    });
  });
  module.def("documents_in",
             [](const Corpus& indexed, const std::vector<std::pair<uint64_t, uint64_t>>& parts) {
               std::vector<Range> ranges;
               for (const auto& [start, count] : parts) ranges.push_back({start, count});
               return numbers_without_gil([&] { return documents_in(indexed, ranges); });
             });
}

}  // namespace torchshards
