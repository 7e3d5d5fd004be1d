# Doxygen reads each header through this filter (sed -Ez), which makes documentation of plain comments.
# The head comment describes the file, and so does a comment that has a blank line on both sides.
s#^#/// @file\n#
s#\n\n((//( [^\n]*)?\n)+\n)#\n\n/// @file\n\1#g
# Any other line of comment describes the declaration that follows it.
s#(\n *)///?#\1///#g
# MkDoxy drops indented code, unless it is marked as code.
s#\n *///(((\n *///)?\n *///     [^\n]*)+)#\n///\n/// @code\1\n/// @endcode#g
