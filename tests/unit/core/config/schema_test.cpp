// Tests that configs/schema.json agrees with the config parser on keys, choices,
// ranges and defaults.

#include <boost/algorithm/string/classification.hpp>
#include <boost/algorithm/string/split.hpp>
#include <set>

#include "scratch.hpp"
#include "source_tree.hpp"
#include "testing.hpp"

namespace rankwise::test {
namespace {

TEST_SUITE_BEGIN("config");

using Schema = nlohmann::json;
using KeyPath = Schema::json_pointer;
using Names = std::set<std::string>;

/// Parses a config that has `value` at `place`, together with any keys that must accompany it.
/// Returns the error message, or an empty string if the config is valid.
std::string parse_error_for(const KeyPath& place, const Schema& value) {
  const std::string path = place.to_string();
  Schema config = Schema::object();
  if (path.starts_with("/sim/faults/0/")) {
    config["sim"]["faults"][0] = {{"kind", "slow_link"}, {"rank", 2}, {"factor", 2}};
    if (path.ends_with("bit")) config["sim"]["faults"][0] = {{"kind", "flip_bit"}, {"rank", 2}};
    if (path.find("/side") != std::string::npos)
      config["sim"]["faults"][0] = {{"kind", "partition"}, {"rank", 2}};
  }
  if (path.starts_with("/sim/cluster/rack/")) config["sim"]["cluster"]["rack"]["nodes"] = 1;
  if (path == "/trace_limit") config["trace"] = "run.json";
  config[place] = value;
  try {
    Config::parse(config.dump());
  } catch (const ConfigError& error) {
    return error.what();
  }
  return "";
}

/// Returns the names in the comma-separated list that follows `lead` in an error message.
Names listed_in(const std::string& error, const std::string& lead) {
  REQUIRE_MESSAGE(error.find(lead) != std::string::npos, error);
  const std::string list = error.substr(error.find(lead) + lead.size());
  Names names;
  boost::algorithm::split(names, list, boost::algorithm::is_any_of(", "),
                          boost::algorithm::token_compress_on);
  return names;
}

void check_range(const Schema& node, const KeyPath& place) {
  const auto beyond = [&](const Schema& bound, int side) -> Schema {
    const double value = bound;
    if (node.value("type", Schema()) == "integer") return value + side * (1 + value / 1e15);
    return value + side * (value == 0 ? 1e-3 : value / 100);
  };
  for (const auto& [name, side] : {std::pair("minimum", -1), std::pair("maximum", 1)}) {
    if (!node.contains(name)) continue;
    CHECK(parse_error_for(place, node[name]) == "");
    CHECK(parse_error_for(place, beyond(node[name], side)) != "");
  }
  if (node.contains("exclusiveMinimum"))
    CHECK(parse_error_for(place, node["exclusiveMinimum"]) != "");
  if (node.contains("not")) CHECK(parse_error_for(place, node["not"].at("const")) != "");
}

/// Checks an object's required keys and its limit on keys. Every value is 1, which suits all
/// required keys except a fault's kind.
void check_object(const Schema& node, const KeyPath& place) {
  Schema object = Schema::object();
  if (node.contains("maxProperties")) {
    while (object.size() < node["maxProperties"]) object[std::to_string(object.size())] = 1;
    CHECK(parse_error_for(place, object) == "");
    object["one more"] = 1;
    CHECK(parse_error_for(place, object) != "");
  }
  if (!node.contains("properties")) return;
  const Names required = node.value("required", Names());
  for (const std::string& key : required) object[key] = key == "kind" ? Schema("crash") : Schema(1);
  CHECK(parse_error_for(place, object) == "");
  for (const std::string& key : required) {
    Schema without = object;
    without.erase(key);
    CHECK(parse_error_for(place, without) != "");
  }
}

/// Checks a node of the schema and all nodes below it. Returns the number of keys that it visited.
int check_node(const Schema& root, Schema node, const KeyPath& place) {
  INFO(place.to_string());
  if (node.contains("$ref"))
    node.update(root.at(KeyPath(node["$ref"].get<std::string>().substr(1))));
  check_range(node, place);
  check_object(node, place);
  if (const Schema any = node.value("additionalProperties", Schema()); any.is_object())
    check_range(any, place / "any");
  if (node.contains("enum"))
    CHECK(listed_in(parse_error_for(place, "???"), "one of ") == node["enum"].get<Names>());
  for (const Schema& example : node.value("examples", Schema::array()))
    CHECK(parse_error_for(place, example) == "");
  if (node.contains("default"))
    CHECK(Schema::parse(Config{.elastic = Config::Elastic()}.to_json()).at(place) ==
          node["default"]);

  int keys = node.contains("items") ? check_node(root, node["items"], place / 0) : 0;
  for (const Schema& other : node.value("anyOf", Schema::array()))
    keys += check_node(root, other, place);
  if (!node.contains("properties")) return keys;
  Names known;
  for (const auto& [key, inner] : node["properties"].items()) {
    known.insert(key);
    keys += 1 + check_node(root, inner, place / key);
  }
  CHECK(node["additionalProperties"] == false);
  CHECK(listed_in(parse_error_for(place / "???", 1), "the keys here are ") == known);
  return keys;
}

TEST_CASE("the schema is in step with the parser") {
  const Schema root = Schema::parse(contents_of(source_path("configs/schema.json")));
  CHECK(check_node(root, root, KeyPath()) > 80);
}

TEST_SUITE_END();

}  // namespace
}  // namespace rankwise::test
