// Bindings of shuffles, mixtures and schedules.
#include "order/schedule.h"
#include "python/binding.h"

namespace torchshards {
namespace {

// `served` has the length and the number of the rows that the epoch has given so far.
Order order_of_documents(uint64_t tokens, uint32_t length, uint32_t track_bits, uint64_t drawn,
                         uint64_t epoch, const std::vector<std::pair<uint32_t, uint64_t>>& served,
                         bool repeats_first, uint64_t seed, uint64_t source) {
  std::vector<ServedRows> earlier;
  for (const auto& [its_length, rows] : served) earlier.push_back({its_length, rows});
  const auto tracked = std::make_shared<TrackedEpochs>(
      TrackedEpochs{drawn, epoch, Tracks(tokens, track_bits, length, earlier),
                    Tracks(tokens, track_bits, length), repeats_first});
  return {tokens / length, Shuffle::kNone, seed, source, nullptr, tracked};
}

Order grown_order(Order order, uint64_t drawn, uint64_t epoch, std::vector<Order> parts) {
  uint128 rows = 0;
  for (const Order& part : parts) rows += part.size;
  require(parts.empty() || rows == order.size, "the parts must hold every row");
  order.grown = std::make_shared<GrownEpoch>(GrownEpoch{drawn, epoch, std::move(parts)});
  return order;
}

// Blocks of consecutive rows. Empty ones are left out.
BlockList blocks_of_sizes(const Numbers& sizes) {
  auto blocks = std::make_shared<Blocks>();
  uint64_t first = 0;
  for (const uint64_t size : to_vector(sizes)) {
    require(size <= INT64_MAX - first, "too many rows");
    if (size) blocks->push_back({first, size});
    first += size;
  }
  return {blocks};
}

void bind_shuffles(py::module_& module) {
  py::enum_<Shuffle>(module, "Shuffle")
      .value("none", Shuffle::kNone)
      .value("feistel", Shuffle::kFeistel)
      .value("affine", Shuffle::kAffine);
  py::enum_<Remainder>(module, "Remainder")
      .value("drop", Remainder::kDrop)
      .value("fill", Remainder::kFill)
      .value("carry_over", Remainder::kCarryOver);

  py::class_<BlockList>(module, "Blocks")
      .def(py::init(&blocks_of_sizes))
      .def("__len__", [](const BlockList& list) { return list.blocks->size(); });
  py::class_<Order>(module, "Order")
      .def(py::init([](const BlockList& list, uint64_t window, uint64_t seed, uint64_t source) {
        const auto blocks = std::make_shared<BlockOrder>(list.blocks, window);
        return Order{blocks->size(), Shuffle::kBlock, seed, source, blocks};
      }))
      .def(py::init<uint64_t, Shuffle, uint64_t, uint64_t>(), py::arg("size"), py::arg("shuffle"),
           py::arg("seed"), py::arg("source") = 0)
      .def_static("of_documents", order_of_documents, py::arg("tokens"), py::arg("length"),
                  py::arg("track_bits"), py::arg("drawn"), py::arg("epoch"), py::arg("served"),
                  py::arg("repeats_first"), py::arg("seed"), py::arg("source"))
      .def("grown", grown_order, py::arg("drawn"), py::arg("epoch"), py::arg("parts"))
      .def("key", &Order::key)
      .def("rows", [](const Order& order, uint64_t epoch, uint64_t first, uint64_t count) {
        require(first < order.size && count <= order.size - first, "positions out of range");
        py::array_t<uint64_t> rows(static_cast<py::ssize_t>(count));
        order.fill(epoch, first, count, rows.mutable_data());
        return rows;
      });
}

void bind_mixtures(py::module_& module) {
  py::class_<Interleave>(module, "Interleave")
      .def(py::init([](const Numbers& weights) { return Interleave(to_vector(weights)); }))
      .def("counts",
           [](const Interleave& interleave, uint64_t positions) {
             const std::vector<uint64_t> counts = interleave.counts(positions);
             return Numbers(static_cast<py::ssize_t>(counts.size()), counts.data());
           })
      .def("longest_within",
           [](const Interleave& interleave, const Numbers& limits, uint64_t most) {
             return interleave.longest_within(to_vector(limits), most);
           });
  py::class_<MixtureInterval>(module, "MixtureInterval")
      .def(py::init<uint64_t, uint64_t, Interleave, std::vector<uint32_t>, std::vector<uint64_t>,
                    std::string>());
  py::class_<Mixture, std::shared_ptr<Mixture>>(module, "Mixture")
      .def(py::init<std::vector<Order>, std::vector<MixtureInterval>>())
      .def("draw", [](const Mixture& mixture, uint64_t first, uint64_t count) {
        Draws draws;
        mixture.draw(first, count, draws);
        return std::tuple(draws.sources, draws.rows, draws.keys);
      });
}

std::array<uint64_t, 3> as_numbers(Cursor cursor) {
  return {cursor.epoch, cursor.offset, cursor.position};
}

void bind_schedule(py::module_& module) {
  py::class_<Steps>(module, "Steps")
      .def(py::init([](uint64_t epoch_rows, uint64_t step_rows, Remainder remainder,
                       std::array<uint64_t, 3> origin) {
        return Steps(epoch_rows, step_rows, remainder, {origin[0], origin[1], origin[2]});
      }))
      .def("start_of",
           [](const Steps& steps, uint64_t step) { return as_numbers(steps.start_of(step)); })
      .def("step_of", &Steps::step_of)
      .def("after",
           [](const Steps& steps, uint64_t count) { return as_numbers(steps.after(count)); });
  py::enum_<Assign>(module, "Assign")
      .value("position", Assign::kPosition)
      .value("locality", Assign::kLocality)
      .value("cost", Assign::kCost);
  py::class_<Schedule>(module, "Schedule")
      .def(py::init([](Schedule::Sequence sequence, Steps steps, uint64_t rank, uint64_t world_size,
                       Assign assign, uint64_t micro_batches, uint64_t taken) {
             return Schedule(std::move(sequence), steps, rank, world_size, assign,
                             {micro_batches, taken});
           }),
           py::arg("sequence"), py::arg("steps"), py::arg("rank"), py::arg("world_size"),
           py::arg("assign") = Assign::kPosition, py::arg("micro_batches") = 1,
           py::arg("taken") = 0);
}

}  // namespace

void bind_order(py::module_& module) {
  bind_shuffles(module);
  bind_mixtures(module);
  bind_schedule(module);
}

}  // namespace torchshards
