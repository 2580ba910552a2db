// Puts the tools on one page. Each keeps its state, and Live its connection, while another is shown.

import { createTopBar } from '../shared/components.js';
import { setChildren, h } from '../shared/dom.js';
import { consumeSignInLink } from '../shared/sign-in.js';
import { createFrameTool } from './frame-tool.js';
import { createGuide } from './guide.js';
import { createLiveTool } from './live-tool.js';
import { createTagTool } from './tag-tool.js';
import { createValueTool } from './value-tool.js';

consumeSignInLink();

const tools = [
  {
    name: 'Tag',
    description: 'A Tag says what x and y are. Flip its bits, or choose the types.',
    content: createTagTool(),
  },
  {
    name: 'Value',
    description: 'Type a value and see what the broker stores, or flip its bits.',
    content: createValueTool(),
  },
  {
    name: 'Frame',
    description: 'Compose a message, or paste one, and read it byte by byte.',
    content: createFrameTool(),
  },
  {
    name: 'Live',
    description: 'Publish and subscribe for real, in a sandbox Group of your own.',
    content: createLiveTool(),
  },
  { name: 'Guide', description: 'The protocol in five minutes.', content: createGuide() },
].map(({ name, description, content }) => ({
  name,
  link: h('a', { href: `#${name.toLowerCase()}` }, name),
  section: h(
    'section',
    { class: 'page', 'aria-label': name },
    h('div', { class: 'title' }, h('h1', { tabindex: -1 }, name), h('p', { class: 'muted' }, description)),
    content,
  ),
}));

function showSelectedTool() {
  const selected = tools.find(({ link }) => link.hash === location.hash) ?? tools[0];
  const focusedSection = document.activeElement?.closest('section');
  for (const tool of tools) {
    tool.section.hidden = tool !== selected;
    tool.link.ariaCurrent = tool === selected ? 'page' : null;
  }
  document.title = `${selected.name} · Playground · Metric Broker`;
  // The focused button has just been hidden, so the focus moves to the new tool's heading.
  if (focusedSection) selected.section.querySelector('h1')?.focus();
}

const links = tools.map(({ link }) => link);
const sections = tools.map(({ section }) => section);
setChildren(
  document.body,
  createTopBar(links, h('span', { class: 'badge info' }, 'Playground'), h('a', { href: '/me/metric/' }, 'Console')),
  h('main', {}, sections),
);
addEventListener('hashchange', showSelectedTool);
showSelectedTool();
