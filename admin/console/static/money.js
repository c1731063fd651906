// Money, which the API gives as decimal text. It never passes through a float on its way to a page.
const PLACES = 12;
const cents = { minimumFractionDigits: 2 };
const exact = new Intl.NumberFormat("en", { ...cents, maximumFractionDigits: PLACES });
const threeDigits = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const twoPlaces = new Intl.NumberFormat("en", { ...cents, maximumFractionDigits: 2 });

/** Every digit of an amount. */
export const money = (amount) => exact.format(amount);

/** An amount to two places, or to three digits if it is below 1. */
export const roundMoney = (amount) =>
  amount < 1 ? money(threeDigits.format(amount)) : twoPlaces.format(amount);

/** An amount as a whole number of 10⁻¹² units, in which sums are exact. */
export function toPicos(amount) {
  const [whole, fraction = ""] = amount.split(".");
  return BigInt(whole + fraction.padEnd(PLACES, "0"));
}

export const fromPicos = (picos) => `${BigInt(picos)}e-${PLACES}`;
