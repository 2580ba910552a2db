// The signed-in credential and its claims. The broker enforces them; the console only hides forbidden actions.

import { createClient } from '../shared/sign-in.js';
import { containsGroup } from './group-ranges.js';

/** @import { DomainClient } from '../client/index.js' */
/** @import { SignIn } from '../shared/sign-in.js' */

export class Session {
  /** @param {SignIn} signIn */
  static async open(signIn) {
    const client = createClient(signIn);
    return new Session(signIn, client, await client.me());
  }

  /**
   * @param {SignIn} signIn
   * @param {DomainClient} client
   * @param {Awaited<ReturnType<DomainClient['me']>>} me
   */
  constructor(signIn, client, me) {
    this.signIn = signIn;
    this.client = client;
    this.api = client.metricBroker;
    this.me = me;
  }

  /**
   * @param {'P' | 'S' | 'W'} flag
   * @param {string} [target] a Group or an address; defaults to any Group
   */
  hasFlag(flag, target) {
    const claims = this.me.claims.filter(({ flags }) => flags?.includes(flag));
    return claims.some(({ groups = [] }) =>
      target === undefined ? groups.length > 0 : containsGroup(groups, target.slice(0, 4)),
    );
  }

  get canReadTopics() {
    return this.me.claims.some(({ flags, topics }) => flags?.includes('S') && topics?.length);
  }

  get canAudit() {
    return this.me.claims.some((claim) => claim.audit_flags);
  }

  /** A token cannot manage keys or defaults, but one with W on every Group probably comes from an admin key. */
  get isLikelyAdminToken() {
    return this.me.token && this.hasFlag('W', '0000') && this.hasFlag('W', 'FFFF');
  }
}
