// ---- Panels from pages ----------------------------------------------------------------------------------------------
template <bool IS_V>
class Source {
  static constexpr int USUAL_RUNS = 4;  // of a block, with pages of 16
  // With all panels held, a block's last ones get their buffers too late for a trip to memory.
  static constexpr bool PREFETCH = LATENT && HELD_PANELS == 4;

  const Params& p;
  const TensorMap& map;
  const Blocks all;
  const PageTable<IS_V> table;
  const bool read_once = uniform(table.read_once);

 public:
  DEVICE Source(const Params& p, Tile& tile, const TensorMap& map)
      : p(p), map(map), all(uniform(tile.blocks)), table(p, tile) {}

  // `part` is some `Pieces`. `report` is called after each block.
  template <class Part, class Buffers, class Report>
  DEVICE void load(Part part, Buffers& ring, Report report) const {
    if (p.uses_tma) load_boxes(part, ring, report);
    else copy_rows(part, ring, report);
  }

 private:
  template <class Part, class Buffers, class Report>
  DEVICE void load_boxes(Part part, Buffers& ring, Report report) const {
    int page = table.page_of(table.run_at(all.last - 1, lane()));
    _Pragma("unroll 1") for (BlockIterator blocks(all); !blocks.done(); blocks.advance()) {
      const Place own = table.place_of_box(page, table.run_at(blocks.position, lane()));
      page = table.page_of(table.run_at(blocks.position - 1, lane()));
      Place places[USUAL_RUNS];
      UNROLL for (int index = 0; index < USUAL_RUNS; ++index) places[index] = uniform(own, index);

      UNROLL for (int piece = 0; piece < Part::COUNT; ++piece) {
        Barrier& full = ring.claim();
        auto load_run = [&](int index, Place place) {
          char* to = ring.buffer() + index * p.run_rows * ROW;
          load_chunks<Part::CHUNKS>(to, map, part.column(piece), place, full, blocks.position, read_once);
        };
        if (is_elected()) {
          full.arrive_and_expect(Part::CHUNKS * CHUNK);
          UNROLL for (int index = 0; index < USUAL_RUNS && (index == 0 || index < p.block_runs); ++index)
            load_run(index, places[index]);
          if (PREFETCH && piece + 1 < Part::COUNT)
            prefetch_panel(map, part.column(piece + 1), places[0], blocks.position);
        }
        _Pragma("unroll 1") for (int index = USUAL_RUNS; index < p.block_runs; ++index) {
          const Place place = uniform(index < 32 ? own : later_place(blocks.position), index);
          if (is_elected()) load_run(index, place);
        }
        part.advance(ring);
      }
      report(blocks, all);
    }
  }

  // Of a block with more runs than there are lanes.
  DEVICE Place later_place(int block) const {
    const int run = table.run_at(block, 32 + lane());
    return table.place_of_box(table.page_of(run), run);
  }

  template <class Part, class Buffers, class Report>
  DEVICE void copy_rows(Part part, Buffers& ring, Report report) const {
    auto run_of = [&](int block, int round) { return table.run_at(block, table.row_looked_up(round)); };
    int pages[2] = {table.page_of(run_of(all.last - 1, 0)), table.page_of(run_of(all.last - 1, 1))};
    _Pragma("unroll 1") for (BlockIterator blocks(all); !blocks.done(); blocks.advance()) {
      u32 rows[2];
      UNROLL for (int round = 0; round < 2; ++round)
        rows[round] = table.row_offset(pages[round], run_of(blocks.position, round), 0);
      UNROLL for (int round = 0; round < 2; ++round) pages[round] = table.page_of(run_of(blocks.position - 1, round));
      _Pragma("unroll 1") for (int piece = 0; piece < Part::COUNT; ++piece) {
        Barrier& full = ring.claim();
        UNROLL for (int round = 0; round < 2; ++round) {
          const u32 to = shared_address(ring.buffer()) + 32 * round * ROW, from = rows[round] + part.column(piece) / 8;
          if (read_once && !PAIRED) table.template copy_round<Part::CHUNKS * ROW, true>(to, from);
          else table.template copy_round<Part::CHUNKS * ROW, false>(to, from);
        }
        track_copies(full);
        __syncwarp();
        if (is_elected()) full.arrive();
        part.advance(ring);
      }
      report(blocks, all);
    }
  }
};

// Behind the queue's counter lies whether the scheduler has left any notes for `merge`.
DEVICE u32* has_notes(const Params& p) { return items_taken(p) + 1; }

DEVICE void deal_tiles(const Params& p, const QueryMaps& queries, PagedShared& shared) {
  Scheduler{p, queries, shared}.run();
  const bool merge_follows = SPLIT_KEYS && p.merge_cost < 1 << 30;
  if (merge_follows && blockIdx.x == 0) *has_notes(p) = !shared.totals.are_all_whole();
}
