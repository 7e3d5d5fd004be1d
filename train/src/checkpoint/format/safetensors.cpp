// Implements the safetensors header: an 8-byte length, and then JSON that is padded to a multiple
// of 8 bytes.

#include "checkpoint/format/safetensors.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <nlohmann/json.hpp>

#include "checkpoint/format/json_counts.hpp"
#include "parameters/parts.hpp"
#include "rankwise/detail/helpers/helper_call.hpp"
#include "rankwise/detail/text.hpp"
#include "rankwise/errors.hpp"

namespace rankwise::train {

static_assert(std::endian::native == std::endian::little, "tensors are stored as they lie");

namespace {

const char* safetensors_code(DType dtype) {
  switch (dtype) {
    case DType::Bool:
      return "BOOL";
    case DType::Int8:
      return "I8";
    case DType::UInt8:
      return "U8";
    case DType::Int16:
      return "I16";
    case DType::Int32:
      return "I32";
    case DType::UInt32:
      return "U32";
    case DType::Int64:
      return "I64";
    case DType::UInt64:
      return "U64";
    case DType::Float16:
      return "F16";
    case DType::BFloat16:
      return "BF16";
    case DType::Float32:
      return "F32";
    case DType::Float64:
      return "F64";
    case DType::Float8E4M3:
      return "F8_E4M3";
    case DType::Float8E5M2:
      return "F8_E5M2";
  }
  throw UsageError("not a DType: " + to_string(dtype));
}

std::optional<DType> dtype_of_code(std::string_view code) {
  for (std::size_t i = 0; i < detail::kDTypeCount; ++i) {
    if (const auto dtype = static_cast<DType>(i); code == safetensors_code(dtype)) return dtype;
  }
  return std::nullopt;
}

/// Returns the header's bytes, with the 8 that give its length.
std::string header_text(const File& file) {
  if (file.size() == 0) fail_at(file.path(), "it is empty");
  const std::string start = file.read(0, std::min<std::int64_t>(file.size(), 9));
  const std::uint64_t length = start.size() < 9 ? 0 : detail::unpack<std::uint64_t>(start).front();
  if (length == 0 || length > kMaxHeaderBytes || start.back() != '{') {
    require_no_other_format(file);
    fail_at(file.path(), "it is no safetensors file, or its first bytes are damaged");
  }
  const std::int64_t bytes = 8 + static_cast<std::int64_t>(length);
  if (bytes > file.size()) {
    fail_at(file.path(), fmt::format("it is cut off: it has {} bytes, and its header alone has {}",
                                     file.size(), bytes));
  }
  return file.read(0, bytes);
}

/// Throws a UsageError or an exception of nlohmann::json. The offsets count from the header's end.
HeaderEntry header_entry_in(const nlohmann::json& json) {
  const auto code = json.at("dtype").get<std::string>();
  const Shape offsets = shape_in(json.at("data_offsets"));
  if (offsets.size() != 2 || offsets[0] > offsets[1]) throw UsageError("its offsets are no range");
  HeaderEntry entry{code, dtype_of_code(code), shape_in(json.at("shape")), offsets[0], offsets[1]};
  if (!entry.dtype) return entry;
  const Tensor like = Tensor::zeros(entry.shape, *entry.dtype, Device::meta());
  if (std::cmp_not_equal(like.bytes(), entry.end - entry.begin)) {
    throw UsageError(fmt::format("it has {} bytes, and {}{} needs {}", entry.end - entry.begin,
                                 to_string(like.dtype()), to_string(like.shape()), like.bytes()));
  }
  return entry;
}

std::map<std::string, HeaderEntry> parse_header(const File& file, std::string_view text) {
  std::map<std::string, HeaderEntry> tensors;
  std::string where = "its header";
  try {
    const nlohmann::json json = nlohmann::json::parse(text);
    for (const auto& item : json.items()) {
      if (item.key() == "__metadata__") continue;
      where = "tensor " + detail::quote(detail::shorten(item.key(), 300));
      tensors[item.key()] = header_entry_in(item.value());
    }
  } catch (const std::exception& error) {
    fail_at(file.path(),
            fmt::format("it is damaged: {}: {}", where, detail::shorten(error.what(), 300)));
  }
  return tensors;
}

/// Throws unless the tensors follow each other, and end where the file does.
void require_filled(const File& file, const Header& header) {
  std::vector<std::pair<std::int64_t, std::int64_t>> ranges;
  ranges.reserve(header.tensors.size());
  for (const auto& [name, entry] : header.tensors) ranges.emplace_back(entry.begin, entry.end);
  std::ranges::sort(ranges);
  std::int64_t next = 0;
  for (const auto& [begin, end] : ranges) {
    if (begin != next) fail_at(file.path(), "it is damaged: its tensors overlap, or leave a gap");
    next = end;
  }
  const std::int64_t present = file.size() - header.bytes;
  if (present == next) return;
  fail_at(file.path(), fmt::format("it is {}: it has {} bytes of data, and its header lists {}",
                                   present < next ? "cut off" : "damaged", present, next));
}

}  // namespace

void require_no_other_format(const File& file) {
  const std::string start = file.read(0, std::min<std::int64_t>(file.size(), 64));
  if (start.starts_with("version https://git-lfs")) {
    fail_at(file.path(),
            "it is a Git LFS pointer, and not the file itself\nhint: run `git lfs pull`");
  }
  // torch.save() writes a zip archive, and before PyTorch 1.6 wrote a pickle with this start.
  if (start.starts_with("PK\x03\x04") || start.starts_with("\x80\x02\x8a\x0a")) {
    fail_at(file.path(), fmt::format("it is a pickle or a zip archive, as torch.save() writes, and "
                                     "no safetensors file\n{}",
                                     kPickleHint));
  }
  if (start.starts_with("GGUF")) fail_at(file.path(), "it is a GGUF file, and no safetensors file");
  if (start.starts_with("<!") || start.starts_with("<html"))
    fail_at(file.path(), "it is a web page\nhint: download the file itself, and not its page");
}

Header read_header(const File& file) {
  const std::string text = header_text(file);
  Header header{std::ssize(text), sha256(text),
                parse_header(file, std::string_view(text).substr(8))};
  require_filled(file, header);
  for (auto& [name, entry] : header.tensors) {
    entry.begin += header.bytes;
    entry.end += header.bytes;
  }
  return header;
}

std::string write_header(File& file, std::vector<TensorInfo>& infos, std::int64_t step) {
  std::ranges::stable_sort(infos, std::greater(),
                           [](const TensorInfo& info) { return size_of(info.dtype); });
  // Loaders that read the metadata require a "format", and "pt" means row-major.
  nlohmann::json header{{"__metadata__", {{"format", "pt"}, {"step", std::to_string(step)}}}};
  std::uint64_t offset = 0;
  for (const auto& [name, dtype, shape] : infos) {
    const std::uint64_t end = offset + numel_of(shape) * size_of(dtype);
    header[name] = {{"dtype", safetensors_code(dtype)},
                    {"shape", std::vector(shape.begin(), shape.end())},
                    {"data_offsets", {offset, end}}};
    offset = end;
  }
  std::string text = header.dump();
  text.resize((text.size() + 7) / 8 * 8, ' ');
  if (std::ssize(text) > kMaxHeaderBytes)
    fail_at(file.path(), "the tensors' names and shapes pass safetensors' limit of 100 MB");

  const std::uint64_t size = text.size();
  text.insert(0, detail::pack(std::span(&size, 1)));
  file.write(text);
  return text;
}

}  // namespace rankwise::train
