// Bindings of time series.
#include "python/binding.h"
#include "series/collator.h"

namespace torchshards {
namespace {

Keep keep_named(const std::string& name) {
  require(name == "start" || name == "end" || name == "random", "no such way to crop");
  return name == "start" ? Keep::kStart : name == "end" ? Keep::kEnd : Keep::kRandom;
}

template <class Value>
py::array values_of(Reader& reader, const SeriesRow& row) {
  py::array_t<Value> values({row.channels(), row.length()});
  Value* out = values.mutable_data();
  for (uint64_t channel = 0; channel < row.channels(); ++channel) {
    row.copy(reader, channel, 0, row.length(), out + channel * row.length());
  }
  return values;
}

}  // namespace

void bind_series(py::module_& module) {
  py::class_<ListLevel>(module, "ListLevel").def(py::init<uint32_t, uint64_t>());
  py::class_<SeriesColumn>(module, "SeriesColumn")
      .def(py::init<std::string, std::string, uint32_t, bool>());
  py::class_<ArrowBatch>(module, "ArrowBatch")
      .def(py::init<std::string, std::shared_ptr<File>, std::vector<std::pair<uint64_t, uint64_t>>,
                    uint64_t, ListLevel, ListLevel, uint32_t>());
  py::class_<SeriesTable, std::shared_ptr<SeriesTable>>(module, "SeriesTable")
      .def(py::init([](std::vector<ArrowBatch> batches, std::vector<SeriesColumn> columns,
                       uint64_t handle, uint64_t largest_bytes) {
        return SeriesTable(std::move(batches), std::move(columns),
                           in_memory(handle, largest_bytes));
      }))
      .def("blocks",
           [](const SeriesTable& source) {
             auto blocks = std::make_shared<Blocks>();
             for (size_t i = 0; i < source.batches.size(); ++i) {
               blocks->push_back({source.first_rows[i], source.batches[i].rows});
             }
             return BlockList{blocks};
           })
      // Its values, and for each other column a string, an item's bytes or None.
      .def("read", [](const SeriesTable& source, uint64_t number) {
        Reader reader;
        SeriesRow row;
        without_gil([&] { row.locate(reader, source, number); });
        py::list items;
        for (size_t column = 0; column < source.columns.size(); ++column) {
          char item[8] = {};
          if (source.columns[column].is_text) {
            const std::optional<std::string> text = row.text(reader, column);
            items.append(text ? text_of(*text) : py::none());
          } else {
            items.append(row.copy_item(reader, column, item) ? py::object(py::bytes(item, 8))
                                                             : py::none());
          }
        }
        return py::make_tuple(
            row.value_bytes() == 4 ? values_of<float>(reader, row) : values_of<double>(reader, row),
            items);
      });
  module.def("series_fields", series_fields);
  // Each source is a table, and the name of the part that is kept of a series that is too long.
  module.def(
      "series_request",
      [](const std::vector<std::pair<std::shared_ptr<SeriesTable>, std::string>>& tables,
         const std::vector<std::string>& fields, uint64_t batch_size, uint64_t length,
         uint64_t channels, bool bfloat16, bool compact, uint64_t ahead_bytes,
         uint64_t ahead_rows) {
        std::vector<SeriesSource> sources;
        for (const auto& [table, keep] : tables) sources.push_back({table, keep_named(keep)});
        return series_request(std::move(sources), {batch_size, length, channels, bfloat16, compact},
                              fields, ahead_bytes, ahead_rows);
      },
      py::arg("sources"), py::arg("fields"), py::arg("batch_size"), py::arg("length"),
      py::arg("channels"), py::arg("bfloat16"), py::arg("compact"), py::arg("ahead_bytes"),
      py::arg("ahead_rows"));
}

}  // namespace torchshards
