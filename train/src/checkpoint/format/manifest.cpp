// Writes, parses and validates manifests. A manifest on disk may be damaged, so every number in it
// is checked before it is used. A manifest can list millions of pieces, so it is never held as a
// JSON tree.

#include "checkpoint/format/manifest.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>
#include <nlohmann/json.hpp>

#include "checkpoint/format/json_counts.hpp"
#include "rankwise/detail/text.hpp"
#include "rankwise/train/checkpoints.hpp"

namespace rankwise::train {
namespace {

using Json = nlohmann::json;

constexpr std::string_view kFormat = "rankwise-checkpoint";
constexpr std::string_view kChecksumStart = R"({"sha256":")";
constexpr std::int64_t kVersion = 1;
constexpr std::int64_t kMaxManifestBytes = std::int64_t{16} << 30;
constexpr std::int64_t kChecksumPrefixBytes = std::ssize(kChecksumStart) + 64 + 2;

/// Returns the first bytes of a manifest, which hold the checksum of the bytes that follow.
std::string checksum_prefix(const std::string& checksum) {
  return fmt::format("{}{}\",", kChecksumStart, checksum);
}

/// Appends a comma, unless the text ends with the opening of a list or an object.
void separate(std::string& text) {
  if (text.back() != '[' && text.back() != '{') text += ',';
}

void append_tensor(std::string& text, const StoredTensor& tensor) {
  const auto out = std::back_inserter(text);
  fmt::format_to(out, R"({{"dtype":"{}","pieces":[)", to_string(tensor.dtype));
  for (const auto& [piece, member, offset, checksums] : tensor.pieces) {
    separate(text);
    const std::string_view quote = checksums.empty() ? "" : "\"";
    text += fmt::format(R"({{"block":[{}],"corner":[{}],"count":{},"first":{},"offset":{},)"
                        R"("rank":{},"sha256":[{}{}{}]}})",
                        fmt::join(piece.part.block, ","), fmt::join(piece.part.corner, ","),
                        piece.count, piece.part.first, offset, member, quote,
                        fmt::join(checksums, "\",\""), quote);
  }
  fmt::format_to(out, R"(],"shape":[{}],)", fmt::join(tensor.shape, ","));
  if (tensor.stored_shape.size() > 0)
    fmt::format_to(out, R"("stored_shape":[{}],)", fmt::join(tensor.stored_shape, ","));
  fmt::format_to(out, R"("weight":{}}})", tensor.is_weight);
}

/// Returns the manifest's text after its checksum.
std::string manifest_body(const Manifest& manifest) {
  std::string text =
      fmt::format(R"("format":"{}","version":{},"step":{},)", kFormat, kVersion, manifest.step);
  if (!manifest.foreign.empty()) text += R"("foreign":)" + Json(manifest.foreign).dump() + ",";
  if (!manifest.run.empty()) text += R"("run":)" + Json(manifest.run).dump() + ",";
  text += R"("files":[)";
  for (const auto& [member, file] : manifest.files) {
    separate(text);
    text += fmt::format(R"({{"bytes":{},"header_bytes":{},"header_sha256":"{}","rank":{}}})",
                        file.bytes, file.header_bytes, file.header_sha256, member);
  }
  text += R"(],"tensors":{)";
  for (const auto& [name, tensor] : manifest.tensors) {
    separate(text);
    text += Json(name).dump() + ":";
    append_tensor(text, tensor);
  }
  text += "}}";
  return text;
}

// The functions below throw a UsageError or an exception of nlohmann::json. parse_manifest()
// converts both to a CheckpointError that names the file.

/// Throws unless all entries of a list or an object were objects, and so have been taken out.
void require_taken(const Json& json, Json::value_t type) {
  if (json.type() != type || !json.empty()) throw UsageError("a list in it has a wrong entry");
}

/// Takes each file, piece and tensor out of the JSON tree as soon as the parser has finished it.
class ManifestParser {
 public:
  explicit ManifestParser(const fs::path& file) : file_(file) {}

  Manifest parse(const std::string& text) {
    const Json rest = Json::parse(text, [this](int depth, Json::parse_event_t event, Json& json) {
      return keeps(depth, event, json);
    });
    if (rest.at("format").get<std::string>() != kFormat)
      throw UsageError("it is of another format");
    require_version(rest.at("version"));
    require_taken(rest.at("files"), Json::value_t::array);
    require_taken(rest.at("tensors"), Json::value_t::object);
    manifest_.step = count_in(rest.at("step"));
    if (rest.contains("foreign")) rest.at("foreign").get_to(manifest_.foreign);
    if (rest.contains("run")) rest.at("run").get_to(manifest_.run);
    return std::move(manifest_);
  }

 private:
  bool keeps(int depth, Json::parse_event_t event, const Json& json) {
    if (event == Json::parse_event_t::key && depth < std::ssize(keys_)) json.get_to(keys_[depth]);
    if (event == Json::parse_event_t::value && depth == 1 && keys_[1] == "version")
      require_version(json);
    if (event != Json::parse_event_t::object_end) return true;
    if (depth == 2 && keys_[1] == "files") {
      take_file(json);
    } else if (depth == 2 && keys_[1] == "tensors") {
      take_tensor(json);
    } else if (depth == 4 && keys_[1] == "tensors" && keys_[3] == "pieces") {
      take_piece(json);
    } else {
      return true;
    }
    return false;
  }

  void require_version(const Json& json) const {
    if (const std::int64_t version = count_in(json); version != kVersion) {
      fail_at(file_,
              fmt::format("it is of version {}, and this release of Rankwise reads version {}",
                          version, kVersion));
    }
  }

  void take_file(const Json& json) {
    manifest_.files[count_in<int>(json.at("rank"))] = {count_in(json.at("bytes")),
                                                       count_in(json.at("header_bytes")),
                                                       json.at("header_sha256").get<std::string>()};
  }

  void take_piece(const Json& json) {
    const Part part{
        {}, shape_in(json.at("corner")), shape_in(json.at("block")), count_in(json.at("first"))};
    pieces_.push_back({{part, count_in(json.at("count"))},
                       count_in<int>(json.at("rank")),
                       count_in(json.at("offset")),
                       json.at("sha256").get<std::vector<std::string>>()});
  }

  void take_tensor(const Json& json) {
    require_taken(json.at("pieces"), Json::value_t::array);
    StoredTensor tensor{parse_dtype(json.at("dtype").get<std::string>()),
                        shape_in(json.at("shape")), json.at("weight").get<bool>(),
                        std::exchange(pieces_, {})};
    if (json.contains("stored_shape")) tensor.stored_shape = shape_in(json.at("stored_shape"));
    // This throws for a shape that no tensor can have.
    Tensor::zeros(tensor.shape, tensor.dtype, Device::meta());
    for (StoredPiece& stored : tensor.pieces) stored.piece.part.whole = tensor.shape;
    manifest_.tensors.emplace(keys_[2], std::move(tensor));
  }

  const fs::path& file_;
  Manifest manifest_;
  std::array<std::string, 4> keys_;  // The latest key at each depth.
  std::vector<StoredPiece> pieces_;  // Those of the tensor that is being parsed.
};

Manifest parse_manifest(const File& file) {
  if (file.read(0, kChecksumPrefixBytes) != checksum_prefix(sha256(file, kChecksumPrefixBytes)))
    fail_at(file.path(), "it is damaged: it does not match its checksum");
  const auto damaged = [&](const std::exception& error) {
    return "it is damaged: " + detail::shorten(error.what(), 300);
  };
  try {
    return ManifestParser(file.path()).parse(file.read(0, file.size()));
  } catch (const Json::exception& error) {
    fail_at(file.path(), damaged(error));
  } catch (const UsageError& error) {
    fail_at(file.path(), damaged(error));
  }
}

std::string why_invalid(const StoredTensor& tensor, const std::map<int, StoredFile>& files) {
  if (std::string reason = why_invalid_stored_shape(tensor.shape, tensor.stored_shape);
      !reason.empty()) {
    return reason;
  }
  std::vector<Piece> pieces;
  for (const auto& [piece, member, offset, checksums] : tensor.pieces) {
    if (std::string reason = why_invalid(piece); !reason.empty()) return reason;
    const std::int64_t bytes = piece.count * static_cast<std::int64_t>(size_of(tensor.dtype));
    const auto file = files.find(member);
    if (file == files.end() || offset < file->second.header_bytes ||
        offset > file->second.bytes - bytes) {
      return "a piece of it lies in no file";
    }
    if (std::ssize(checksums) != bytes / kChunkBytes + (bytes % kChunkBytes == 0 ? 0 : 1))
      return "a piece of it lacks checksums";
    pieces.push_back(piece);
  }
  const std::optional<TilingError> error = find_tiling_error(std::move(pieces));
  return error ? error->message : "";
}

void require_manifest_size(const fs::path& file, std::int64_t bytes) {
  if (bytes <= kMaxManifestBytes) return;
  fail_at(file, fmt::format("it has {} bytes, and a manifest's limit is {} GiB", bytes,
                            kMaxManifestBytes >> 30));
}

}  // namespace

bool StoredTensor::has_shape_of(const Part& part) const {
  const auto has = [&](const Shape& other) {
    return other == shape || other == shape_in_files(shape, stored_shape);
  };
  return has(part.whole) || has(shape_in_files(part.whole, part.stored_shape));
}

void Manifest::merge(Manifest other) {
  files.merge(other.files);
  tensors.merge(other.tensors);
  for (auto& [name, tensor] : other.tensors) {
    StoredTensor& known = tensors.at(name);
    known.is_weight |= tensor.is_weight;
    std::ranges::move(tensor.pieces, std::back_inserter(known.pieces));
  }
}

std::string file_name_of(int member) { return fmt::format("rank-{:05}.safetensors", member); }

std::string stated_checksum(const fs::path& checkpoint) {
  return File::open(checkpoint / kManifestName).read(0, kChecksumPrefixBytes);
}

bool is_checkpoint(const fs::path& folder) {
  try {
    return File::open(folder / kManifestName).read(0, std::ssize(kChecksumStart)) == kChecksumStart;
  } catch (const CheckpointError&) {
    return false;
  }
}

void write_manifest(const Manifest& manifest, const fs::path& checkpoint) {
  const std::string body = manifest_body(manifest);
  require_manifest_size(checkpoint / kManifestName, kChecksumPrefixBytes + std::ssize(body));
  File file = File::create(checkpoint / kManifestName);
  file.write(checksum_prefix(sha256(body)));
  file.write(body);
  file.finish();
}

Manifest read_manifest(const fs::path& checkpoint) {
  const File file = File::open(checkpoint / kManifestName);
  require_manifest_size(file.path(), file.size());
  Manifest manifest = parse_manifest(file);
  for (const auto& [name, tensor] : manifest.tensors) {
    if (const std::string reason = why_invalid(tensor, manifest.files); !reason.empty())
      fail_at(file.path(),
              fmt::format("it is damaged: tensor {}: {}", detail::quote(name), reason));
  }
  return manifest;
}

}  // namespace rankwise::train
