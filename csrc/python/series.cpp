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
  without_gil([&] {
    for (uint64_t channel = 0; channel < row.channels(); ++channel) {
      row.copy(reader, channel, 0, row.length(), out + channel * row.length());
    }
  });
  return values;
}

// Its values, and for each other column a string, an item's bytes or None.
py::tuple read_row(const SeriesTable& source, uint64_t number) {
  // Every read runs without the GIL, since that of a remote file waits for Python threads.
  Reader reader;
  SeriesRow row;
  std::vector<std::optional<std::string>> found;
  without_gil([&] {
    row.locate(reader, source, number);
    for (size_t column = 0; column < source.columns.size(); ++column) {
      std::string item(8, '\0');
      if (source.columns[column].is_text) {
        found.push_back(row.text(reader, column));
      } else {
        found.push_back(row.copy_item(reader, column, item.data()) ? std::optional(item)
                                                                   : std::nullopt);
      }
    }
  });
  py::list items;
  for (size_t column = 0; column < found.size(); ++column) {
    const std::optional<std::string>& item = found[column];
    const bool is_text = source.columns[column].is_text;
    items.append(!item ? py::none() : is_text ? text_of(*item) : py::bytes(*item));
  }
  return py::make_tuple(
      row.value_bytes() == 4 ? values_of<float>(reader, row) : values_of<double>(reader, row),
      items);
}

// A table, the name of the part that is kept of a series that is too long, and its windows.
using GivenSource =
    std::tuple<std::shared_ptr<SeriesTable>, std::string, std::shared_ptr<SeriesWindows>>;

Request request_for(const std::vector<GivenSource>& given, const SeriesShape& shape,
                    const std::vector<std::string>& fields, uint64_t cached_ahead_bytes,
                    uint64_t decoded_ahead_bytes, uint64_t ahead_rows) {
  std::vector<SeriesSource> sources;
  for (const auto& [table, keep, windows] : given)
    sources.push_back({table, keep_named(keep), windows});
  Request request = series_request(std::move(sources), shape, fields);
  request.cached_ahead = {cached_ahead_bytes, ahead_rows};
  request.decoded_ahead = {decoded_ahead_bytes, ahead_rows};
  return request;
}

}  // namespace

void bind_series(py::module_& module) {
  py::class_<ListLevel>(module, "ListLevel").def(py::init<uint32_t, uint64_t>());
  py::class_<SeriesColumn>(module, "SeriesColumn")
      .def(py::init<std::string, std::string, uint32_t, bool>());
  py::class_<StepTimes>(module, "StepTimes")
      .def(py::init<int, int, std::string, ListLevel, int64_t, bool>());
  py::class_<ArrowBatch>(module, "ArrowBatch")
      .def(py::init<std::string, std::shared_ptr<File>, std::vector<std::pair<uint64_t, uint64_t>>,
                    uint64_t, ListLevel, ListLevel, uint32_t, std::vector<int64_t>, StepTimes,
                    bool>());
  py::class_<SeriesTable, std::shared_ptr<SeriesTable>>(module, "SeriesTable")
      .def(py::init([](std::vector<ArrowBatch> batches, std::vector<SeriesColumn> columns,
                       uint64_t handle, uint64_t largest_bytes) {
        return SeriesTable(std::move(batches), std::move(columns),
                           in_memory(handle, largest_bytes));
      }))
      .def("time_of_step",
           [](const SeriesTable& source, uint64_t number, uint64_t step, int64_t tick) {
             require(tick > 0, "a tick must be positive");
             return make_without_gil([&] {
               Reader reader;
               SeriesRow row;
               row.locate(reader, source, number);
               return row.time_of_step(reader, step, tick);
             });
           })
      .def("read", read_row);
  py::class_<WindowRule>(module, "WindowRule")
      .def(py::init<uint64_t, uint64_t, uint64_t, uint64_t, bool, bool>(), py::arg("future"),
           py::arg("stride"), py::arg("min_history"), py::arg("holdout"), py::arg("is_validation"),
           py::arg("is_shifted"));
  py::class_<SeriesWindows, std::shared_ptr<SeriesWindows>>(module, "SeriesWindows")
      .def(py::init([](WindowRule rule, const Numbers& lengths) {
        return std::make_shared<SeriesWindows>(rule, to_vector(lengths));
      }))
      .def("first_row", &SeriesWindows::first_row)
      .def("series_of", &SeriesWindows::series_of)
      .def("split", &SeriesWindows::split);
  module.def("is_frequency",
             [](const std::string& name) { return Frequency::parse(name).has_value(); });
  module.def("series_fields", series_fields);
  py::class_<SeriesShape>(module, "SeriesShape")
      .def(py::init<uint64_t, uint64_t, uint64_t, bool, bool, uint64_t, float,
                    std::map<std::string, int64_t>, bool>(),
           py::arg("batch_size"), py::arg("length"), py::arg("channels"), py::arg("bfloat16"),
           py::arg("compact"), py::arg("future"), py::arg("missing"), py::arg("ticks"),
           py::arg("moves_start"));
  module.def("series_request", request_for);
}

}  // namespace torchshards
