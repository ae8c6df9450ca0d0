// ---- Chunks of a batch-invariant call -------------------------------------------------------------------------------
// A row's keys are cut at the multiples of CHUNK_KEYS. Each chunk has a softmax of its own, and their results are
// folded from the last to the first. So the bits are the same whether one thread block takes all the chunks in turn, or
// each is a share that `merge` folds.
static_assert(CHUNK_KEYS % BLOCK_N == 0, "chunks are whole blocks");
constexpr int CHUNK_BLOCKS = CHUNK_KEYS / BLOCK_N;

DEVICE Blocks within_chunk(Blocks blocks, int chunk) {
  const Blocks both = {max(blocks.first, chunk * CHUNK_BLOCKS), min(blocks.last, (chunk + 1) * CHUNK_BLOCKS)};
  return both.empty() ? Blocks{0, 0} : both;
}
