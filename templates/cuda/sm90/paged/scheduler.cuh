// ---- Scheduler of a paged call --------------------------------------------------------------------------------------
// What `merge` is told by a work item that holds the first share of a split tile.
struct __align__(16) SplitTile {
  Tile tile;
  int shares, stride;  // no shares, if the item holds none
};
static_assert(sizeof(SplitTile) == 64, "the launcher's size does not match this layout");

// After its partial results the workspace has the queue's counter, and then a note for each part of the line and
// p.split_waves times as many for the shares.
DEVICE u32* items_taken(const Params& p) { return reinterpret_cast<u32*>(partial_row(p, p.partials, 0)); }
DEVICE SplitTile* notes(const Params& p) { return reinterpret_cast<SplitTile*>(items_taken(p) + 4); }

// One warp takes the thread block's work items, announces their tiles to the other warps, and loads Q. An item is a
// part of the line, a share of a split tile, or a whole tile. What the items are depends on the lengths alone, so
// results repeat exactly, whichever thread block takes them.
class Scheduler {
  const Params& p;
  const QueryMaps& queries;
  PagedShared& shared;
  const Totals& totals = shared.totals;
  Walk streamed, split, whole;
  Cursor<TILES> announced;
  QCursor q;
  u32 loads_phase = 0;

 public:
  DEVICE Scheduler(const Params& p, const QueryMaps& queries, PagedShared& shared)
      : p(p), queries(queries), shared(shared) {}

  DEVICE void run() {
{% if shared_prefix %}
    deal_prefix();
{% endif %}
    shared.totals = Totals(p);
    __syncwarp();
    if (!totals.are_all_whole()) clear_unused_notes();
    _Pragma("unroll 1") for (u32 item = blockIdx.x;; item = next_item(item)) {
      const Item own = totals.item(item);
      if (HAS_LINE && own.kind == Kind::streamed) stream(own.index);
      else if (SPLIT_KEYS && own.kind == Kind::split) deal_share(own.index);
      else if (!deal_tile(own.index)) break;
    }
    announce({NO_MORE_TILES});
  }

 private:
  DEVICE u32 next_item(u32 item) const {
    if (!p.has_queue) return item + gridDim.x;
    return gridDim.x + uniform(lane() == 0 ? shared.take_item(items_taken(p)) : 0);
  }

  DEVICE Walk::Found find(Walk& walk, Kind kind, u32 position) const {
    const u32 share_blocks = kind == Kind::streamed ? 1 : totals.share_blocks;
    return walk.find(p, position, [&](int batch) { return Request::of(p, batch).size(p, kind, share_blocks); });
  }

  DEVICE void clear_unused_notes() const {
    const u32 note = lane() * gridDim.x + blockIdx.x;
    const bool is_used = lane() == 0 ? note < totals.parts : note - gridDim.x < totals.shares;
    if (lane() <= p.split_waves && !is_used) notes(p)[note].shares = 0;
  }

  // A team of consecutive items covers each stretch of the line. Its members take neighbouring heads, which lie together
  // in a page, and go through the pages side by side.
  DEVICE void stream(u32 part) {
    const u32 team = part / p.team_size, member = part % p.team_size;
    const u32 end = min((team + 1) * totals.stretch, totals.line);
    if (lane() == 0) notes(p)[part].shares = 0;
    _Pragma("unroll 1") for (u32 position = team * totals.stretch; position < end;) {
      const Walk::Found found = find(streamed, Kind::streamed, position);
      const u32 cost = Request::of(p, found.batch).cost(p);
      const u32 start = position - found.offset % cost;  // of the tile
      Tile tile = tile_at(found.batch, found.offset / cost * p.team_size + member, 0);
      if (start < position || start + cost > end) {
        // The next split tile starts no earlier than with this one's last team, so this sum never comes twice.
        const u32 first_team = start / totals.stretch;
        tile.partial = (first_team + team) * p.team_size + member;
        tile.blocks = portion(tile.blocks, position - start, end - start, cost);
        if (start == position) tell_merge(part, tile, ceil_div(start + cost, totals.stretch) - team, p.team_size);
      }
      position = start + cost;
      announce(tile);
    }
  }

  DEVICE void deal_share(u32 index) {
    const Walk::Found found = find(split, Kind::split, index);
    const Request request = Request::of(p, found.batch);
    const u32 tiles = request.row_tiles * strips(p);
    const u32 share = found.offset / tiles, shares = request.shares(totals.share_blocks);
    Tile tile = dealt_tile(found.batch, found.offset % tiles);
    tile.partial = 2 * gridDim.x + index;  // after those of the line
{% if batch_invariant %}
    tile.blocks = within_chunk(tile.blocks, ceil_div(tile.sequence.keys, CHUNK_KEYS) - 1 - share);
{% else %}
    tile.blocks = share_of(tile.blocks, share, shares);
{% endif %}
    tell_merge(gridDim.x + index, tile, share == 0 ? shares : 0, tiles);
    announce(tile);
  }

{% if shared_prefix %}
  // Its pages are those of the first request that takes it.
  DEVICE void deal_prefix() {
    const int holder = first_request(p, [&](const Sequence& each) { return takes_prefix(p, each); });
    if (holder == p.batch) return;
    const u32 tiles = p.prefix_row_tiles * strips(p);
    _Pragma("unroll 1") for (u32 item = blockIdx.x; item < tiles * p.prefix_shares; item += gridDim.x) {
      const int share = item / tiles;
      Tile tile = tile_at(holder, item % tiles / p.prefix_row_tiles, item % p.prefix_row_tiles);
      tile.sequence = {p.q_rows, p.prefix_keys, 0, 1 + share};
      tile.blocks = share_of({0, p.prefix_keys / BLOCK_N}, share, p.prefix_shares);
      announce(tile);
    }
  }

{% endif %}
  // False if there are no more.
  DEVICE bool deal_tile(u32 index) {
    if (HAS_LINE && !totals.are_all_whole() && p.row_tiles == 1) return false;
    const Walk::Found found = find(whole, Kind::whole, index);
    if (found.batch == p.batch) return false;
    announce(dealt_tile(found.batch, found.offset));
    return true;
  }

  // Strips are taken p.section at a time, whose K and V stay in L2, and within a section the longest tiles first.
  DEVICE Tile dealt_tile(int batch, u32 index) const {
    const u32 row_tiles = Request::of(p, batch).row_tiles;
    const u32 section = index / p.section / row_tiles;
    const u32 rank = index / p.section % row_tiles;
    return tile_at(batch, section * p.section + index % p.section, row_tiles - 1 - rank);
  }

  DEVICE Tile tile_at(int batch, u32 strip, int row_tile) const {
    Tile tile;
    tile.batch = batch;
    tile.pack = strip / V_SPLITS;
    tile.kv_head = u32(tile.pack) / p.packs_per_kv_head;
    tile.first_query = row_tile * (BLOCK_M >> pack_shift(p));
    tile.first_column = strip % V_SPLITS * V_TILE;
    tile.partial = -1;
    tile.has_bad_page = false;
    tile.sequence = Sequence::of(p, batch);
    tile.blocks = visible_blocks(p, tile, 0, BLOCK_M);
{% if shared_prefix %}
    if (takes_prefix(p, tile.sequence)) tile.blocks.first = p.prefix_keys / BLOCK_N;
{% endif %}
    return tile;
  }

  DEVICE void tell_merge(int note, const Tile& tile, int shares, int stride) const {
    if (lane() == 0) notes(p)[note] = {tile, shares, stride};
  }

  // Returns when it is time to take another item: the later that is, the more evenly the thread blocks finish.
  DEVICE void announce(const Tile& next) {
    Tile& tile = shared.common.tiles[announced.index];
    Barrier& placed = shared.slots[announced.index].claim(announced.phase);
    __syncwarp();
    if (lane() == 0) {
      tile = next;
      placed.arrive();
    }
    __syncwarp();
    if (!tile.blocks.empty()) prefetch_page_numbers(tile);
    if (lane() == 0) load_q(tile);
    announced.advance();
    q.advance();
    if (p.has_queue && !tile.blocks.empty()) {
      shared.loads_near_end.wait(loads_phase);
      loads_phase ^= 1;
    }
    __syncwarp();
  }

  DEVICE void prefetch_page_numbers(const Tile& tile) const {
    const int* table = p.page_table + i64(tile.batch) * p.page_table_stride;
    const int first = u32(tile.blocks.first * BLOCK_N) / p.page_size;
    const int last = u32(min(tile.blocks.last * BLOCK_N, tile.sequence.keys) - 1) / p.page_size;
    _Pragma("unroll 1") for (int page = last - 16 * lane(); page >= first; page -= 16 * 32) prefetch(table + page);
  }

  // Q's barrier tells the consumers that the tile has been placed.
  DEVICE void load_q(const Tile& tile) const {
    Barrier& full = shared.common.q_slots[q.index].claim(q.phase);
    if (tile.blocks.empty()) return full.arrive();
    queries.load(shared.common.q[q.index], place_of_q(p, tile), full, L2_HINTS && V_SPLITS == 1);
  }
};

// A short kernel lets the next one set itself up at once. That one still waits for this one's end.
DEVICE void admit_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }

extern "C" __global__ void reset_queue(const __grid_constant__ Params p) {
  admit_next_kernel();
  await_previous_kernel();
  *items_taken(p) = 0;
}
