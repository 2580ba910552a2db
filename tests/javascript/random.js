/** Returns a deterministic generator of integers below a bound. */
export function createSeededRandom(seed) {
  let state = seed;
  return (bound) => {
    state = (state * 48271) % 2147483647;
    return state % bound;
  };
}
