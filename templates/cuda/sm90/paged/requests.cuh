// ---- Requests -------------------------------------------------------------------------------------------------------
// Only the GPU knows the lengths, so each thread block works out its own tiles from them. A request is of one kind:
//     streamed  Its rows fit in one tile, as when decoding. The key blocks of all such tiles are laid end to end, and
//               that line is cut into equal parts.
//     split     It has several tiles, and so many keys that one of them would take a large part of a block's time.
//               All of its tiles are split alike, so that those which run together find K and V in L2.
//     whole     Any other. So are all the requests of a decode, where cutting the line would save less than a merge costs.
// A batch-invariant call has no line: a split request's shares are its chunks, however few its tiles.
enum class Kind { streamed, split, whole };
constexpr u32 ALL_WHOLE = ~0u;  // as the blocks of a share
constexpr bool HAS_LINE = SPLIT_KEYS && !INVARIANT;

DEVICE int strips(const Params& p) { return p.packs * V_SPLITS; }  // tiles of a request that have the same rows

struct Request {
  int row_tiles, blocks;  // the key blocks of its last tile
  int chunks;             // in which any of its queries sees a key

  static DEVICE Request of(const Params& p, int batch) {
    const Sequence sequence = Sequence::of(p, min(batch, p.batch - 1));
    const int queries = batch < p.batch ? sequence.queries : 0;
    int first = first_key(p, sequence.keys - min(queries, BLOCK_M >> pack_shift(p)));
{% if shared_prefix %}
    if (takes_prefix(p, sequence)) first = p.prefix_keys;
{% endif %}
    return {ceil_div(queries << pack_shift(p), BLOCK_M), ceil_div(sequence.keys, BLOCK_N) - int(u32(first) / BLOCK_N),
            ceil_div(sequence.keys, CHUNK_KEYS) - int(u32(first_key(p, sequence.keys - queries)) / CHUNK_KEYS)};
  }

  // A tile's length on the line of streamed tiles. Starting and storing it counts as one more block.
  DEVICE u32 cost(const Params& p) const { return ((blocks >> p.cost_shift) + 1) * p.cost_scale; }
  DEVICE u32 shares(u32 share_blocks) const {
    if (!SPLIT_KEYS) return 1;
    return INVARIANT ? (blocks > share_blocks ? chunks : 1) : max(blocks / share_blocks, 1);
  }

  // What it adds to the requests of a kind: its length on the line, or its work items.
  DEVICE u32 size(const Params& p, Kind kind, u32 share_blocks) const {
    const bool is_streamed = HAS_LINE && row_tiles == 1 && share_blocks != ALL_WHOLE;
    if (kind == Kind::streamed) return is_streamed ? cost(p) * p.team_tiles : 0;
    if (is_streamed || (shares(share_blocks) > 1) != (kind == Kind::split)) return 0;
    return row_tiles * strips(p) * shares(share_blocks);
  }
};

struct Item {
  Kind kind;
  u32 index;  // among those of its kind
};

// The sizes of the whole batch, which every thread block adds up alike.
struct Totals {
  u32 line = 0, stretch = 1, parts = 0;  // each team of `parts` covers a stretch of the line
  u32 share_blocks = 1, shares = 0;      // the fewest blocks in a share of a split tile, and all such shares
  u32 dealt = 0;                         // those and the whole tiles

  DEVICE explicit Totals(const Params& p) {
    constexpr u32 SHORTEST_STRETCH = (128 + BLOCK_N - 1) / BLOCK_N + 1;
    if (!SPLIT_KEYS) return;
    if (INVARIANT) {
      choose_chunked_requests(p);
      return;
    }
    const u32 longest = measure_line(p);
    stretch = max(ceil_div(line, p.teams), SHORTEST_STRETCH * p.cost_scale);
    if (int(longest * ceil_div(p.batch * p.team_tiles, p.teams) - stretch) <= p.merge_cost) {
      share_blocks = ALL_WHOLE;
      return;
    }
    parts = ceil_div(line, stretch) * p.team_size;
    if (p.row_tiles == 1) return;
    share_blocks = blocks_in_a_share(p, p.split_waves);  // for which the workspace has room
    shares = sum(p, Kind::split);
    dealt = shares + sum(p, Kind::whole);
  }

  DEVICE bool are_all_whole() const { return !SPLIT_KEYS || share_blocks == ALL_WHOLE; }

  // That `merge` must read: the line's, and then those of the shares. It adds up the lengths only where that may save some.
  static DEVICE int waves_of_notes(const Params& p) {
    if (HAS_LINE && p.merge_cost < 0) return 1 + p.split_waves;
    const Totals totals(p);
    return totals.are_all_whole() ? 0 : 1 + ceil_div(totals.shares, gridDim.x);
  }

  // Parts of the line wait for memory and the other items for the tensor cores, so the parts are spread among them.
  // A wave of tiles comes last to even out the end, or first if there are no more than that.
  DEVICE Item item(u32 number) const {
    u32 index = number;
    const u32 first_part = dealt <= gridDim.x ? dealt : 0;
    if (parts && number >= first_part) {
      const u32 spacing = dealt <= gridDim.x ? 1 : 1 + (dealt - gridDim.x) / parts;
      const u32 part = (number - first_part) / spacing;
      if (part < parts && (number - first_part) % spacing == 0) return {Kind::streamed, part};
      index -= min(part + 1, parts);
    }
    return index < shares ? Item{Kind::split, index} : Item{Kind::whole, index - shares};
  }

 private:
  // Those with a tile of over half a thread block's work, or fewer if the workspace has no room for all their chunks.
  DEVICE void choose_chunked_requests(const Params& p) {
    share_blocks = p.split_waves ? blocks_in_a_share(p, 2) : ALL_WHOLE;
    while ((shares = sum(p, Kind::split)) > p.split_waves * gridDim.x) share_blocks += share_blocks / 2;
    if (shares == 0) share_blocks = ALL_WHOLE;
    else dealt = shares + sum(p, Kind::whole);
  }

  // Gives the cost of its longest tile.
  DEVICE u32 measure_line(const Params& p) {
    u32 longest = 0;
    _Pragma("unroll 4") for (int first = 0; first < p.batch; first += 32) {
      const Request request = Request::of(p, first + lane());
      line += request.size(p, Kind::streamed, share_blocks);
      if (request.row_tiles == 1) longest = max(longest, request.cost(p));
    }
    line = __reduce_add_sync(ALL_LANES, line);
    return __reduce_max_sync(ALL_LANES, longest);
  }

  DEVICE u32 sum(const Params& p, Kind kind) const {
    u32 size = 0;
    _Pragma("unroll 4") for (int first = 0; first < p.batch; first += 32)
      size += Request::of(p, first + lane()).size(p, kind, share_blocks);
    return __reduce_add_sync(ALL_LANES, size);
  }

  // So many that the shares fill at most so many waves.
  static DEVICE u32 blocks_in_a_share(const Params& p, int waves) {
    constexpr u32 FEWEST = (1024 + BLOCK_N - 1) / BLOCK_N;  // a smaller share costs more to merge than it saves
    constexpr float BEYOND_ROUNDING = 1.01f;
    float blocks = 0;
    _Pragma("unroll 1") for (int first = 0; first < p.batch; first += 32) {
      const Request request = Request::of(p, first + lane());
      if (request.row_tiles > 1 || !HAS_LINE) blocks += float(request.row_tiles) * request.blocks;
    }
    UNROLL for (int step = 1; step < 32; step *= 2) blocks += __shfl_xor_sync(ALL_LANES, blocks, step);
    const float each = __fdividef(blocks * strips(p) * BEYOND_ROUNDING, waves * gridDim.x);
    return max(u32(ceilf(each)), FEWEST);
  }
};
