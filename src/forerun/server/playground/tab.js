// What one tab keeps over a reload, such as its open chat and its unsent message. The browser may refuse it.

export function keepForTab(name, text) {
  try {
    sessionStorage.setItem(`forerun.${name}`, text);
  } catch {
    // It is still on the page.
  }
}

export function keptForTab(name) {
  try {
    return sessionStorage.getItem(`forerun.${name}`);
  } catch {
    return null;
  }
}
