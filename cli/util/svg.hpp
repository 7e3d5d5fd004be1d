// A small builder of SVG pictures, for any subcommand of `rankwise`.

#pragma once

#include <fmt/format.h>

#include <string>
#include <string_view>

#include "util/text.hpp"

namespace rankwise::cli {

/// A drawing on a white background. Text is escaped. Colors and other attributes are not, so they
/// must never come from a user's file.
class Svg {
 public:
  void rectangle(double x, double y, double width, double height, std::string_view color) {
    body_ += fmt::format(R"(<rect x="{:.1f}" y="{:.1f}" width="{:.1f}" height="{:.1f}" fill="{}"/>)"
                         "\n",
                         x, y, width, height, color);
  }
  void dot(double x, double y, std::string_view color) {
    body_ += fmt::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="2.2" fill="{}"/>)"
                         "\n",
                         x, y, color);
  }
  /// Draws a line through `points`, which has the form "x,y x,y ...".
  void line(std::string_view points, std::string_view color) {
    body_ += fmt::format(R"(<polyline points="{}" fill="none" stroke="{}" stroke-width="1.5"/>)"
                         "\n",
                         points, color);
  }
  void text(double x, double y, std::string_view words, std::string_view anchor = "start",
            std::string_view color = "#222") {
    body_ += fmt::format(R"(<text x="{:.1f}" y="{:.1f}" text-anchor="{}" fill="{}">{}</text>)"
                         "\n",
                         x, y, anchor, color, xml_text(words));
  }

  std::string finish(double width, double height) const {
    return fmt::format(
        R"(<svg xmlns="http://www.w3.org/2000/svg" width="{0}" height="{1}" viewBox="0 0 {0} {1}" )"
        R"(font-family="sans-serif" font-size="11">)"
        "\n"
        R"(<rect width="{0}" height="{1}" fill="white"/>)"
        "\n{2}</svg>\n",
        width, height, body_);
  }

 private:
  std::string body_;
};

}  // namespace rankwise::cli
