/**
 * The callbacks of one kind of event.
 * @template T
 */
export class Listeners {
  /** @type {((event: T) => void)[]} */
  #callbacks = [];

  /**
   * @param {(event: T) => void} callback
   * @returns {() => void} removes the callback
   */
  add(callback) {
    this.#callbacks = [...this.#callbacks, callback];
    return () => {
      this.#callbacks = this.#callbacks.filter((registered) => registered !== callback);
    };
  }

  get count() {
    return this.#callbacks.length;
  }

  /** @param {T} event */
  emit(event) {
    for (const callback of this.#callbacks) {
      try {
        callback(event);
      } catch (error) {
        // Rethrown asynchronously, so that the remaining listeners and ops of the frame still run.
        queueMicrotask(() => {
          throw error;
        });
      }
    }
  }
}
