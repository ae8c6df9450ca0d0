// ---- Producer -------------------------------------------------------------------------------------------------------
// One thread picks the thread block's tiles and keeps the rings full.
struct Producer {
  const Params& p;
  const QueryMaps& queries;
  const KeyValueSource& source;
  Shared& shared;
  BlockSender sender;
  QCursor q;
  KVCursor k, v{FIRST_V};

  DEVICE void run() {
    TileScheduler scheduler;
    for (u32 wave = 0;; ++wave) {
      Tile tile;
      if (!scheduler.next(p, wave, tile)) {
        tile.batch = NO_MORE_TILES;
        tile.blocks = {0, 0};
      }
      shared.tiles[wave % TILES] = tile;
      if (!SCHEDULER_READS_MEMORY && wave == 0) await_previous_kernel();

      if (tile.blocks.empty()) {
        claim_q().arrive();
        if (tile.batch == NO_MORE_TILES) return;
      } else {
        load_tile(tile);
      }
      q.advance();
    }
  }

 private:
  // K is one block ahead of V, as it is in the consumers.
  DEVICE void load_tile(const Tile& tile) {
    BlockIterator blocks(tile.blocks);
    sender.start_tile(p, tile);
    int next = load_k(tile, blocks.position);
    load_q(tile);
    _Pragma("unroll 1") while (!blocks.done()) {
      sender.load_bias(p, shared, tile);
      const int block = next;
      blocks.advance();
      if (!blocks.done()) next = load_k(tile, blocks.position);
      load_v(tile, block);
    }
  }

  // Waits until the next buffer of Q is free. Its barrier also tells the consumers that the tile has been placed.
  DEVICE Barrier& claim_q() { return shared.q_slots[q.index].claim(q.phase); }

  DEVICE void load_q(const Tile& tile) {
    Barrier& full = claim_q();
    const Place place = place_of_rows(p, tile, 0, {tile.sequence.q_start + tile.first_query, PACKED ? 0 : tile.batch});
    queries.load(shared.q[q.index], place, full, L2_HINTS && V_SPLITS == 1);
  }

  // Gives the number of the block at this position.
  DEVICE int load_k(const Tile& tile, int position) {
    Barrier& full = shared.k_slot(k.index).claim(k.phase);
    const int block = sender.announce(p, shared, k.index, position);
    source.load_keys(p, tile, block, shared.k(k.index), full);
    k.advance();
    return block;
  }

  DEVICE void load_v(const Tile& tile, int block) {
    Barrier& full = shared.v_slot(v.index).claim(v.phase);
    source.load_values(p, tile, block, shared.v(v.index), full);
    v.advance();
  }
};
