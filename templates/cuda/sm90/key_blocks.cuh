// ---- The order of the key blocks ------------------------------------------------------------------------------------
// Producer and consumers go through a tile's blocks with this, from the last, which has the edges, to the first.
struct BlockIterator {
  int first, block;

  DEVICE explicit BlockIterator(Blocks blocks) : first(blocks.first), block(blocks.last - 1) {}
  DEVICE bool done() const { return block < first; }
  DEVICE bool is_final() const { return block == first; }
  DEVICE void advance() { --block; }
};
