// ---- The order of the key blocks ------------------------------------------------------------------------------------
// Producer and consumers go through a tile's blocks with this, from the last, which has the edges, to the first.
struct BlockIterator {
  int first, position;

  DEVICE explicit BlockIterator(Blocks blocks) : first(blocks.first), position(blocks.last - 1) {}
  DEVICE bool done() const { return position < first; }
  DEVICE bool is_final() const { return position == first; }
  DEVICE void advance() { --position; }
};
