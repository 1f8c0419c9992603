// Runs one method of a .pte on inputs from .npy files. Exits with 1 if that fails, 2 on bad input.
#include <executorch/extension/data_loader/buffer_data_loader.h>
#include <executorch/extension/data_loader/file_data_loader.h>
#include <executorch/extension/data_loader/mmap_data_loader.h>
#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>
#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/backend/options.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <list>
#include <map>
#include <optional>
#include <sstream>
#include <stdexcept>

#include "npy.h"

// Only deprecated calls give the value that a non-tensor input was exported with.
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

namespace {

using executorch::aten::ScalarType;
using executorch::runtime::DataLoader;
using executorch::runtime::Error;
using executorch::runtime::EValue;
using executorch::runtime::HierarchicalAllocator;
using executorch::runtime::Result;
using executorch::runtime::Span;
using executorch::runtime::TensorInfo;
namespace extension = executorch::extension;

const char* const kUsage =
    "usage: lowerdeck-runner PROGRAM.pte [INPUT.npy]... [--output FOLDER] [--method NAME] "
    "[--repeat N] [--weights FILE.ptd] [--loader file|mmap|buffer] [--weight-cache off|on]\n"
    "       lowerdeck-runner --serve";

// A .ptd without weights. With none at all, a delegate that looks for its weights crashes.
alignas(64) const uint8_t kNoWeights[] = {
#include "no_weights.inc"
};

const std::map<ScalarType, std::string> kTypes = {
    {ScalarType::Bool, "b1"},  {ScalarType::Byte, "u1"},   {ScalarType::Char, "i1"},
    {ScalarType::Short, "i2"}, {ScalarType::UInt16, "u2"}, {ScalarType::Int, "i4"},
    {ScalarType::Long, "i8"},  {ScalarType::Half, "f2"},   {ScalarType::Float, "f4"},
    {ScalarType::Double, "f8"},
};

struct BadInput : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Options {
  std::vector<std::string> files;
  std::map<std::string, std::string> flags = {
      {"--output", ""},  {"--method", "forward"}, {"--repeat", "0"},
      {"--weights", ""}, {"--loader", "file"},    {"--weight-cache", "off"}};
};

Options parse(const std::vector<std::string>& words) {
  Options options;
  for (size_t at = 0; at < words.size(); ++at) {
    const std::string word = words[at] == "-o" ? "--output" : words[at];
    if (options.flags.count(word) && at + 1 < words.size()) {
      options.flags[word] = words[++at];
    } else if (word.rfind('-', 0) == 0) {
      throw BadInput(kUsage);
    } else {
      options.files.push_back(word);
    }
  }
  const std::string& repeat = options.flags["--repeat"];
  const bool is_count = !repeat.empty() && repeat.size() < 10 &&
                        repeat.find_first_not_of("0123456789") == std::string::npos;
  const std::string &loader = options.flags["--loader"], &cache = options.flags["--weight-cache"];
  const bool are_choices = (loader == "file" || loader == "mmap" || loader == "buffer") &&
                           (cache == "off" || cache == "on");
  if (options.files.empty() || !is_count || !are_choices) throw BadInput(kUsage);
  return options;
}

template <typename Sizes>
std::string describe(const std::string& type, const Sizes& sizes) {
  std::string text;
  for (auto size : sizes) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return type + "[" + text + "]";
}

const std::string& npy_type(ScalarType type) {
  if (!kTypes.count(type)) throw std::runtime_error("a tensor has a dtype that .npy cannot hold");
  return kTypes.at(type);
}

// Whether smaller sizes are allowed is for the runtime to say, when the input is set.
extension::TensorPtr load_input(const std::string& path, const TensorInfo& info) {
  Array array;
  try {
    array = read_npy(path);
  } catch (const std::runtime_error& error) {
    throw BadInput(error.what());
  }
  const auto bounds = info.sizes();
  if (array.type != npy_type(info.scalar_type()) || array.shape.size() != bounds.size() ||
      !std::equal(array.shape.begin(), array.shape.end(), bounds.begin(), std::less_equal<>())) {
    throw BadInput(path + " is " + describe(array.type, array.shape) + ", but the program takes " +
                   describe(npy_type(info.scalar_type()), bounds));
  }
  const std::vector<uint8_t> order(info.dim_order().begin(), info.dim_order().end());
  auto stored = std::make_shared<Array>(transposed(array, {order.begin(), order.end()}));
  return extension::for_blob(stored->data.data(), array.shape, info.scalar_type())
      .dim_order(order)
      .deleter([stored](void*) {})
      .make_tensor_ptr();
}

template <typename Number>
Array scalar(const char* type, Number value) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(&value);
  return {type, {}, {bytes, bytes + sizeof value}};
}

Array to_array(const EValue& value) {
  if (value.isInt()) return scalar("i8", value.toInt());
  if (value.isDouble()) return scalar("f8", value.toDouble());
  if (value.isBool()) return scalar("b1", value.toBool());
  const auto& tensor = value.toTensor();
  const auto* bytes = static_cast<const uint8_t*>(tensor.const_data_ptr());
  Array stored{npy_type(tensor.scalar_type()), {}, {bytes, bytes + tensor.nbytes()}};
  std::vector<size_t> logical(tensor.dim());
  for (size_t axis = 0; axis < logical.size(); ++axis) {
    stored.shape.push_back(tensor.size(tensor.dim_order()[axis]));
    logical[tensor.dim_order()[axis]] = axis;
  }
  return transposed(stored, logical);
}

std::filesystem::path output_path(const std::filesystem::path& folder, size_t index) {
  return folder / ("output_" + std::to_string(index) + ".npy");
}

void report(const std::vector<EValue>& outputs, const std::filesystem::path& folder) {
  if (!folder.empty()) std::filesystem::create_directories(folder);
  for (size_t index = 0; index < outputs.size(); ++index) {
    if (outputs[index].isNone()) continue;
    const Array array = to_array(outputs[index]);
    std::printf("output_%zu %s\n", index, describe(array.type, array.shape).c_str());
    if (!folder.empty()) write_npy(output_path(folder, index), array);
  }
}

void keep_inputs(Options options, size_t outputs) {
  options.files.push_back(options.flags["--weights"]);
  for (size_t index = 0; index < outputs && !options.flags["--output"].empty(); ++index) {
    const auto output = output_path(options.flags["--output"], index);
    for (const std::string& input : options.files) {
      std::error_code absent;
      if (std::filesystem::equivalent(output, input, absent)) {
        throw BadInput("cannot write " + output.string() + ": that would overwrite the input " + input);
      }
    }
  }
}

template <typename Loader>
std::unique_ptr<DataLoader> opened(const std::string& path, Result<Loader> loader) {
  if (!loader.ok()) throw BadInput("cannot read " + path + ": it is missing");
  return std::make_unique<Loader>(std::move(*loader));
}

// It holds for the methods that are loaded from now on.
void set_weight_cache(bool is_on) {
  if (!executorch::runtime::get_backend_class("XnnpackBackend")) return;
  executorch::runtime::BackendOptions<1> options;
  options.set_option("weight_cache_enabled", is_on);
  if (executorch::runtime::set_option("XnnpackBackend", options.view()) != Error::Ok) {
    throw std::runtime_error("XNNPACK has no option for its weight cache");
  }
}

// A loaded program. Each method has its own first arena. They share the others, where a program
// with several methods keeps its state.
class Program {
 public:
  explicit Program(Options options) {
    const std::string &program = options.files[0], &weights = options.flags["--weights"];
    set_weight_cache(options.flags["--weight-cache"] == "on");
    module_ = std::make_unique<extension::Module>(
        open(program, options.flags["--loader"]), nullptr, nullptr, nullptr,
        weights.empty()
            ? std::make_unique<extension::BufferDataLoader>(kNoWeights, sizeof kNoWeights)
            : open(weights, options.flags["--loader"]));
    if (module_->load() != Error::Ok) {
      throw BadInput("cannot read " + program + ": it is truncated or not a .pte" +
                     (weights.empty() ? "" : ", or " + weights + " is not its .ptd"));
    }
    load_those_that_share();
  }

  extension::Module& module() { return *module_; }

 private:
  struct Memory {
    std::vector<uint8_t> own;
    std::vector<Span<uint8_t>> arenas;
    std::optional<HierarchicalAllocator> allocator;
  };

  struct alignas(128) Block {
    char bytes[128];
  };

  std::unique_ptr<DataLoader> open(const std::string& path, const std::string& loader) {
    using Mmap = extension::MmapDataLoader;
    if (loader == "mmap") return opened(path, Mmap::from(path.c_str(), Mmap::MlockConfig::NoMlock));
    auto file = opened(path, extension::FileDataLoader::from(path.c_str()));
    if (loader == "file") return file;
    const size_t size = *file->size();
    char* bytes = files_.emplace_back(size / sizeof(Block) + 1).front().bytes;
    if (!std::ifstream(path, std::ios::binary).read(bytes, size)) {
      throw BadInput("cannot read " + path);
    }
    return std::make_unique<extension::BufferDataLoader>(bytes, size);
  }

  // Loading a method sets its buffers to their first values, so all load before any runs.
  void load_those_that_share() {
    const auto names = module_->method_names();
    if (!names.ok() || names->size() < 2) return;
    std::map<std::string, std::vector<size_t>> sizes;
    for (const std::string& name : *names) {
      const auto meta = module_->method_meta(name);
      if (!meta.ok() || meta->num_memory_planned_buffers() < 2) continue;
      for (size_t id = 0; id < meta->num_memory_planned_buffers(); ++id) {
        sizes[name].push_back(*meta->memory_planned_buffer_size(id));
        if (id > 0 && shared_[id].size() < sizes[name][id]) shared_[id].resize(sizes[name][id]);
      }
    }
    for (const auto& [name, each] : sizes) {
      Memory& memory = memories_[name];
      memory.own.resize(each[0]);
      for (size_t id = 0; id < each.size(); ++id) {
        // A method with shared state asks for less of its arena than it uses.
        std::vector<uint8_t>& arena = id ? shared_[id] : memory.own;
        memory.arenas.emplace_back(arena.data(), arena.size());
      }
      memory.allocator.emplace(Span<Span<uint8_t>>(memory.arenas.data(), memory.arenas.size()));
      // A method that fails here fails again when it is asked for, and is reported then.
      (void)module_->load_method(name, &*memory.allocator);
    }
  }

  std::list<std::vector<Block>> files_;
  std::map<size_t, std::vector<uint8_t>> shared_;
  std::map<std::string, Memory> memories_;
  std::unique_ptr<extension::Module> module_;  // last, so that it goes before its memory does
};

bool has_its_delegates(const extension::MethodMeta& meta) {
  for (size_t index = 0; index < meta.num_backends(); ++index) {
    if (!executorch::runtime::get_backend_class(*meta.get_backend_name(index))) return false;
  }
  return true;
}

void run(extension::Module& module, Options options) {
  const std::string &program = options.files[0], &name = options.flags["--method"];
  const auto meta = module.method_meta(name);
  if (!meta.ok()) throw BadInput(program + " has no method " + name);
  keep_inputs(options, meta->num_outputs());
  auto method = module.method(name);
  if (!method.ok()) {
    if (has_its_delegates(*meta) &&
        (method.error() == Error::NotFound || method.error() == Error::InvalidExternalData)) {
      throw BadInput("the weights of " + program + " are in a .ptd file: pass its own as --weights");
    }
    throw std::runtime_error(name + " does not load: was this runner built for another program?");
  }

  std::vector<EValue> inputs;
  std::vector<extension::TensorPtr> tensors;
  size_t wanted = 0;
  for (size_t index = 0; index < meta->num_inputs(); ++index) {
    // An input that is not a tensor was fixed at export, and the method holds its value.
    inputs.push_back((*method)->get_input(index));
    if (inputs.back().isTensor() && ++wanted < options.files.size()) {
      tensors.push_back(load_input(options.files[wanted], *meta->input_tensor_meta(index)));
      inputs.back() = *tensors.back();
      if (module.set_input(name, inputs.back(), index) != Error::Ok) {
        throw BadInput(options.files[wanted] + " has a shape that the program does not take");
      }
    }
  }
  if (wanted + 1 != options.files.size()) {
    throw BadInput(name + " takes " + std::to_string(wanted) + " input files");
  }

  // The first run gives the outputs, and is the warm-up for the timed ones.
  std::vector<double> times;
  for (int round = 0; round <= std::stoi(options.flags["--repeat"]); ++round) {
    const auto start = std::chrono::steady_clock::now();
    const auto outputs = module.execute(name, inputs);
    const std::chrono::duration<double, std::milli> took = std::chrono::steady_clock::now() - start;
    if (!outputs.ok()) {
      throw std::runtime_error(name + " failed with error " + std::to_string(int(outputs.error())));
    }
    round == 0 ? report(*outputs, options.flags["--output"]) : times.push_back(took.count());
  }
  if (!times.empty()) {
    std::sort(times.begin(), times.end());
    std::printf("runs %zu median_ms %.4f min_ms %.4f max_ms %.4f\n", times.size(),
                times[times.size() / 2], times.front(), times.back());
  }
}

// Each line holds the arguments of one run, between tabs, and is answered up to a line "done".
// A program stays loaded, with its state, until a line names another or is just "--reset".
void serve() {
  std::optional<Program> program;
  std::string loaded;
  for (std::string line; std::getline(std::cin, line);) {
    if (line == "--reset") {
      // Only loading a method gives its buffers their first values.
      program.reset();
    } else {
      std::vector<std::string> words;
      std::istringstream fields(line);
      for (std::string word; std::getline(fields, word, '\t');) words.push_back(word);
      const Options options = parse(words);
      if (!program || options.files[0] != loaded) {
        program.emplace(options);
        loaded = options.files[0];
      }
      run(program->module(), options);
    }
    std::puts("done");
    std::fflush(stdout);
  }
}

}  // namespace

int main(int count, char** arguments) {
#include "environment.inc"
  const std::vector<std::string> words(arguments + 1, arguments + count);
  try {
    if (words == std::vector<std::string>{"--serve"}) {
      serve();
    } else {
      const Options options = parse(words);
      run(Program(options).module(), options);
    }
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return dynamic_cast<const BadInput*>(&error) ? 2 : 1;
  }
}
