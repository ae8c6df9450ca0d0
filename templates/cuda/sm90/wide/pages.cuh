// ---- Panels from pages ----------------------------------------------------------------------------------------------
template <bool IS_V>
class Source {
  const Params& p;
  Tile& tile;
  const TensorMap& map;
  const PageTable<IS_V> table{p, tile};

 public:
  DEVICE Source(const Params& p, Tile& tile, const TensorMap& map) : p(p), tile(tile), map(map) {}

  // Of each block, PIECES pieces of BYTES bytes a row, from `first_column` on.
  template <int PIECES, int BYTES, class Buffers, class Report>
  DEVICE void load(Buffers& ring, int first_column, Report report) const {
    if (p.uses_tma) load_boxes<PIECES, BYTES>(ring, first_column, report);
    else copy_rows<PIECES, BYTES>(ring, first_column, report);
  }

 private:
  template <int PIECES, int BYTES, class Buffers, class Report>
  DEVICE void load_boxes(Buffers& ring, int first_column, Report report) const {
    int page = table.page_of(table.run_at(tile.blocks.last - 1, lane()));
    _Pragma("unroll 1") for (BlockIterator blocks(tile.blocks); !blocks.done(); blocks.advance()) {
      const Place first_place = table.place_of_box(page, table.run_at(blocks.position, lane()));
      page = table.page_of(table.run_at(blocks.position - 1, lane()));
      report(blocks);
      _Pragma("unroll 1") for (int piece = 0; piece < PIECES; ++piece) {
        Barrier& full = ring.claim();
        __syncwarp();
        if (lane() == 0) full.arrive_and_expect(64 * BYTES);
        _Pragma("unroll 1") for (int index = lane(); index < p.block_runs; index += 32) {
          Place place = first_place;
          if (index >= 32) {
            const int run = table.run_at(blocks.position, index);
            place = table.place_of_box(table.page_of(run), run);
          }
          char* to = ring.buffer() + index * p.run_rows * ROW;
          UNROLL for (int chunk = 0; chunk < BYTES / ROW; ++chunk) {
            const int column = first_column + piece * BYTES / 2 + 64 * chunk;
            load_for_both(blocks.position + chunk, to + chunk * CHUNK, map, column, place, full, table.read_once);
          }
        }
        ring.advance();
      }
    }
  }

  template <int PIECES, int BYTES, class Buffers, class Report>
  DEVICE void copy_rows(Buffers& ring, int first_column, Report report) const {
    int pages[2];
    UNROLL for (int round = 0; round < 2; ++round) pages[round] = table.page_of(table.run_at(tile.blocks.last - 1, table.row_looked_up(round)));
    _Pragma("unroll 1") for (BlockIterator blocks(tile.blocks); !blocks.done(); blocks.advance()) {
      report(blocks);
      u32 rows[2];
      UNROLL for (int round = 0; round < 2; ++round) {
        rows[round] = table.row_offset(pages[round], table.run_at(blocks.position, table.row_looked_up(round)), first_column);
        pages[round] = table.page_of(table.run_at(blocks.position - 1, table.row_looked_up(round)));
      }
      _Pragma("unroll 1") for (int piece = 0; piece < PIECES; ++piece) {
        Barrier& full = ring.claim();
        UNROLL for (int round = 0; round < 2; ++round) {
          const u32 to = shared_address(ring.buffer()) + 32 * round * ROW;
          if (table.read_once && !PAIRED) table.template copy_round<BYTES, true>(to, rows[round] + piece * BYTES / 16);
          else table.template copy_round<BYTES, false>(to, rows[round] + piece * BYTES / 16);
        }
        track_copies(full);
        __syncwarp();
        if (lane() == 0) full.arrive();
        ring.advance();
      }
    }
  }
};
