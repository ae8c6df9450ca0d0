// ---- Panels and jobs ------------------------------------------------------------------------------------------------
// A cell is the P' and dS' of one block of queries and one tile of keys. Each is four squares of 64 keys by 64 queries,
// which lie in the workspace as they will in shared memory.
constexpr int SQUARE = 64 * ROW;
struct Cell {
  char weights[GROUPS][2][SQUARE], ds[GROUPS][2][SQUARE];
};

// A panel is the cells of p.span_tiles tiles, p.span_blocks blocks, and p.fold of the heads that share those keys.
// A line of it is one head's block. It has at most 32 tiles and 32 lines, so that a warp can look at all at once.
// p.section panels make a round, whose cells fill one of p.buffers buffers.
struct Panel {
  int batch, kv_head, head_part, query_split, key_split;

  // Panels that lie beyond the diagonal or a sequence's end have no work, and this order keeps them together.
  static DEVICE Panel of(const Params& p, u32 number) {
    Panel panel;
    panel.kv_head = take_digit(number, p.kv_heads);
    panel.head_part = take_digit(number, p.head_parts);
    panel.key_split = take_digit(number, p.key_splits);
    panel.query_split = take_digit(number, p.query_splits);
    panel.batch = number;
    return panel;
  }
  static DEVICE u32 take_digit(u32& number, u32 base) {
    const u32 digit = number % base;
    number /= base;
    return digit;
  }

  static DEVICE int lines(const Params& p) { return p.fold * p.span_blocks; }
  DEVICE int first_tile(const Params& p) const { return key_split * p.span_tiles; }
  DEVICE int first_block(const Params& p) const { return query_split * p.span_blocks; }
  DEVICE int first_head(const Params& p) const { return kv_head * p.group + head_part * p.fold; }
  DEVICE int end_head(const Params& p) const { return min(first_head(p) + p.fold, (kv_head + 1) * p.group); }
};

// A panel's jobs of scores each fill the cells of one tile and two lines. Its jobs of products each compute a piece of
// the dK or dV of a tile, or of the dQ of a line.
DEVICE u32 score_jobs(const Params& p) { return p.span_tiles * ceil_div(Panel::lines(p), 2); }
DEVICE u32 key_jobs(const Params& p) { return p.span_tiles * (K_PIECES + V_PIECES); }
DEVICE u32 product_jobs(const Params& p) { return key_jobs(p) + Panel::lines(p) * K_PIECES; }

// The jobs of a round that have ended. These counters follow the ticket, which has 64 bits.
struct Progress {
  u32 scores, products;
};
DEVICE Progress& progress_of(const Params& p, u32 round) { return workspace_part<Progress>(p, 0)[1 + round]; }

// Jobs are claimed in this order: a round's scores, the products of the round before, the next round's scores, and so on.
// So a job waits only for jobs that already run, and those have mostly ended.
struct Ticket {
  int round;  // the first products belong to round -1, and the last scores to round p.rounds: neither exists
  u32 panel, job;  // within the round, and within the panel
  bool is_scores;

  static DEVICE Ticket of(const Params& p, u64 number) {
    const u32 scores = p.section * score_jobs(p), both = scores + p.section * product_jobs(p);
    const u32 phase = number / both;
    u32 rest = number - u64(phase) * both;
    const bool is_scores = rest < scores;
    if (!is_scores) rest -= scores;
    const u32 job = Panel::take_digit(rest, is_scores ? score_jobs(p) : product_jobs(p));
    return {int(phase) - !is_scores, rest, job, is_scores};
  }
  DEVICE bool is_beyond_last(const Params& p) const { return round >= p.rounds + is_scores; }
  DEVICE bool exists(const Params& p) const { return round >= 0 && round < p.rounds; }
  DEVICE u32* ended(const Params& p) const { return is_scores ? &progress_of(p, round).scores : &progress_of(p, round).products; }

  // The panel's, tile by tile.
  DEVICE Cell* cells(const Params& p) const {
    const u32 panels_before = u32(round) % p.buffers * p.section + panel;
    return workspace_part<Cell>(p, p.cells_at) + panels_before * p.span_tiles * Panel::lines(p);
  }
};

enum class Task : int { scores, product, stop };

// The cells that a product runs over, a bit for each: its tile's lines, or its line's tiles.
struct Visited {
  u32 cells, whole_cells;  // of the others, the second 64 rows lie beyond the sequence
  DEVICE int slabs() const { return __popc(cells) + __popc(whole_cells); }
};

struct Job {
  Task task;
  Tile tile;  // for dQ, the panel's first
  Cell* cells;  // the first of its own
  u32* ended;

  Step steps[2];  // of scores. One with no active warpgroup has no cell

  Link link;  // of a product, as are all that follow
  int piece;
  int head, block;  // for dK and dV, the panel's first
  Visited visited;

  DEVICE Sum sum(const Params& p, int group) const { return sum_of(p, link.gradient, link.number * GROUPS + group, piece); }
};
