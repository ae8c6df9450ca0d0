// ---- The walk along a tile's list -----------------------------------------------------------------------------------
// Each entry is read a step before it is needed. Beyond the list's end comes a block that has no keys.
struct ListWalk {
  const ListedBlock* list;  // null for a bias that is not planned
  int position, end, beyond_keys;
  ListedBlock entry;

  DEVICE ListWalk(const Params& p, const Tile& tile)
      : list(!ADDITIVE || p.block_lists ? BlockLists{p}.of(tile) : nullptr),
        position(tile.blocks.first),
        end(tile.blocks.last),
        beyond_keys(ceil_div(p.kv_seq, BLOCK_N)) {
    read();
  }

  DEVICE bool done() const { return position >= end; }
  DEVICE void advance() {
    ++position;
    read();
  }

 private:
  DEVICE void read() {
    if (done()) entry = {beyond_keys, 0, 0};
    else entry = !ADDITIVE || list ? list[position] : ListedBlock::unplanned(position);
  }
};

// The rows of K or V, for `Reader`.
struct KeyRows {
  const unsigned short* next;
  int rows_left;

  DEVICE KeyRows(const Params& p, const Tile& tile, const unsigned short* column, int row, i64 stride)
      : walk(p, tile), own_row(column + row * stride), keys(tile.sequence.keys) {}

  DEVICE void enter_block(i64 stride) {
    next = own_row + walk.entry.index * BLOCK_N * stride;
    rows_left = keys - walk.entry.index * BLOCK_N;
  }
  DEVICE void leave_block(i64) { walk.advance(); }

 private:
  ListWalk walk;
  const unsigned short* own_row;
  int keys;
};
